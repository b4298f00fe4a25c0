"""Writes each step's metrics to `metrics.jsonl` and to TensorBoard."""

import contextlib
import dataclasses
import importlib.util
import json
import logging
import os
import time
from pathlib import Path
from typing import Any

from .._base.errors import InputError, writing
from .._base.metrics import FORMAT_VERSION, StepMetrics
from .folder import RunFolder

_log = logging.getLogger(__name__)

_GROUPS = {
    "train": ("loss", "gradient_norm", "learning_rate"),
    "validation": ("acceptance_length",),
    "speed": (
        *("tokens_per_second", "target_tokens_per_second", "drafter_tokens_per_second"),
        *("target_wait_seconds", "drafter_wait_seconds", "queue_fill"),
    ),
}


def uses_tensorboard(setting: bool | None) -> bool:
    if setting is False or importlib.util.find_spec("tensorboard"):
        return setting is not False
    if setting:
        raise InputError("--tensorboard needs that package: pip install tensorboard")
    _log.warning("No TensorBoard logs: pip install tensorboard, or give --no-tensorboard.")
    return False


class Logs:
    """Appends to the logs, after dropping the rows past `first_step`, which will be redone."""

    def __init__(self, folder: RunFolder, first_step: int, tensorboard: bool) -> None:
        self._name = f"the metrics in {folder.path}"
        with writing(self._name), contextlib.ExitStack() as files:
            folder.metrics.touch()
            self._file = files.enter_context(folder.metrics.open("r+b"))
            self._keep_rows(first_step)
            self._events = _Events(folder.tensorboard, first_step) if tensorboard else None
            files.pop_all()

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
            if self._events:
                self._events.add(scalars)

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
        with contextlib.suppress(OSError), self._file:
            if self._events:
                self._events.close()


def _step_of(line: bytes) -> int | None:
    try:
        return int(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):
        return None


class _Events:
    """Writes TensorBoard events unbuffered: `SummaryWriter` loses steps to a kill or full disk."""

    def __init__(self, folder: Path, first_step: int) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder.mkdir(exist_ok=True)
        self._new_event = event_pb2.Event
        seconds, fraction = divmod(time.time_ns(), 10**9)
        path = folder / f"events.out.tfevents.{seconds}.{fraction:09}"
        self._writer = RecordWriter(path.open("wb"))
        self._write(file_version="brain.Event:2")
        # This hides what an earlier start wrote from that step on.
        self._write(step=first_step + 1, session_log={"status": event_pb2.SessionLog.START})

    def add(self, row: dict[str, Any]) -> None:
        values = [
            {"tag": f"{group}/{name}", "simple_value": row[name]}
            for group, names in _GROUPS.items()
            for name in names
            if row.get(name) is not None
        ]
        self._write(step=row["step"], summary={"value": values})

    def _write(self, **fields: Any) -> None:
        self._writer.write(self._new_event(wall_time=time.time(), **fields).SerializeToString())
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
