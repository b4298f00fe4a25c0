"""The run's folder, which one run owns at a time."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import filelock

from .._errors import InputError


class RunFolder:
    def __init__(self, out: str | Path) -> None:
        self.path = Path(os.path.expanduser(out))
        self.drafter = self.path / "drafter"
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
        """The lock ends with the process. A run that wrote nothing leaves nothing."""
        lock = filelock.FileLock(self.path / ".lock", blocking=False)
        new = [each for each in (self.path, *self.path.parents) if not os.path.lexists(each)]
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise InputError(
                f"another run is using {self.path}: stop that one, or choose another --out"
            ) from None
        except OSError as error:
            raise InputError(f"cannot write to --out {self.path}: {error.strerror}") from None
        try:
            if not resume:
                self._check_unused()
            yield
        finally:
            with contextlib.suppress(OSError):
                if new and os.listdir(self.path) == [".lock"]:
                    os.unlink(lock.lock_file)
                    for each in new:
                        each.rmdir()
            lock.release()

    def _check_unused(self) -> None:
        if (
            os.path.lexists(self.drafter)
            or self.has_metrics
            or any(self.checkpoints.glob("step-*"))
        ):
            raise InputError(
                f"{self.path} already holds a run: continue it with train --resume, or choose "
                "another --out"
            )
