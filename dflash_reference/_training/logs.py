"""Writes each step's metrics to `metrics.jsonl` and to the dashboards."""

import contextlib
import dataclasses
import json
import logging
import os
from typing import Any

from .._base.errors import writing
from .._base.metrics import FORMAT_VERSION, StepMetrics
from .._settings.training import TrainConfig
from .dashboards import TensorBoard, Wandb
from .folder import RunFolder

_log = logging.getLogger(__name__)


class Logs:
    """Appends to the logs, after dropping the rows past `first_step`, which will be redone."""

    def __init__(self, folder: RunFolder, first_step: int, config: TrainConfig) -> None:
        self._name = f"the metrics in {folder.path}"
        with writing(self._name), contextlib.ExitStack() as files:
            folder.metrics.touch()
            self._file = files.enter_context(folder.metrics.open("r+b"))
            self._keep_rows(first_step)
            self._dashboards: list[TensorBoard | Wandb] = []
            if config.tensorboard:
                self._dashboards.append(TensorBoard(folder.tensorboard, first_step))
            if config.wandb:
                self._dashboards.append(Wandb(folder.path, first_step, config))
            for dashboard in self._dashboards:
                files.callback(dashboard.close)
            self._files = files.pop_all()

    def _keep_rows(self, steps: int) -> None:
        end = rows = 0
        self._last: tuple[int, dict[str, Any]] | None = None  # where that step's row starts
        for line in self._file:
            if line.strip():
                step = _step_of(line)
                if rows == steps or (step or 0) > steps or not line.endswith(b"\n"):
                    break
                rows += step is not None
                self._last = (end, json.loads(line)) if step == steps else None
            end += len(line)
        self._file.truncate(self._file.seek(end))
        if rows < steps:
            _log.warning("metrics.jsonl lacks %d of the first %d steps.", steps - rows, steps)

    def add(self, metrics: StepMetrics) -> None:
        row = {**dataclasses.asdict(metrics), "format_version": FORMAT_VERSION}
        self._write(json.dumps(row), row)

    def _write(self, line: str, scalars: dict[str, Any]) -> None:
        with writing(self._name):
            self._file.write(line.encode() + b"\n")
            self._file.flush()
            for dashboard in self._dashboards:
                dashboard.add(scalars)

    @property
    def lacks_acceptance(self) -> bool:
        """Whether the row that was resumed from has no acceptance length. Ask before `add`."""
        return self._last is not None and self._last[1].get("acceptance_length") is None

    def add_acceptance(self, length: float | None) -> None:
        """Complete the row that was resumed from, in one write, so that a kill cannot lose it."""
        if self._last and length is not None:
            (start, row), end = self._last, self._file.tell()
            line = json.dumps({**row, "acceptance_length": length}).ljust(end - start - 1)
            self._file.seek(start)
            self._write(line, {"step": row["step"], "acceptance_length": length})

    def sync(self) -> None:
        """Flush the rows to disk, so that a checkpoint cannot outlast them in a power cut."""
        with writing(self._name):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        # A write that failed has been reported.
        with contextlib.suppress(OSError):
            self._files.close()


def _step_of(line: bytes) -> int | None:
    try:
        return int(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):
        return None
