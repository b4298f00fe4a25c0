"""The run's folder, which one run owns at a time."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from .._base.errors import InputError
from .._base.files import locked_folder


class RunFolder:
    def __init__(self, out: str | Path) -> None:
        self.path = Path(os.path.expanduser(out))
        self.drafter = self.path / "drafter"
        self.best = self.path / "best"
        self.checkpoints = self.path / "checkpoints"
        self.metrics = self.path / "metrics.jsonl"
        self.config = self.path / "resolved-config.toml"
        self.tensorboard = self.path / "tensorboard"
        self.report = self.path / "report.html"
        self.trace = self.path / "trace.json"

    @property
    def has_metrics(self) -> bool:
        return os.path.isfile(self.metrics) and self.metrics.stat().st_size > 0

    @contextlib.contextmanager
    def claimed(self, resume: bool) -> Iterator[None]:
        """Lock the folder. Unless the run resumes, it must not hold an earlier one."""
        with locked_folder(self.path):
            if not resume and self._holds_run():
                raise InputError(
                    f"{self.path} already holds a run: continue it with train --resume, or choose "
                    "another --out"
                )
            yield

    def _holds_run(self) -> bool:
        has_drafter = os.path.lexists(self.drafter) or os.path.lexists(self.best)
        return has_drafter or self.has_metrics or any(self.checkpoints.glob("step-*"))
