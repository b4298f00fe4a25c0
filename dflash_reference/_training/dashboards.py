"""Sends each step's scalars to TensorBoard and to Weights & Biases."""

import importlib.util
import logging
import os
import time
import uuid
from pathlib import Path
from typing import Any

from .._base.errors import InputError, one_line
from .._base.files import atomic_file
from .._settings.config_file import stored_settings
from .._settings.training import TrainConfig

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
    if setting is False or _is_installed("tensorboard"):
        return setting is not False
    if setting:
        raise InputError("--tensorboard needs that package: pip install tensorboard")
    _log.warning("No TensorBoard logs: pip install tensorboard, or give --no-tensorboard.")
    return False


def check_wandb(config: TrainConfig) -> None:
    if config.wandb and not _is_installed("wandb"):
        raise InputError("--wandb needs that package: pip install wandb")


def _is_installed(package: str) -> bool:
    """Look for a real package: both tools leave folders of their name, which import as empty."""
    spec = importlib.util.find_spec(package)
    return bool(spec and spec.origin)


def _scalars(row: dict[str, Any]) -> dict[str, float]:
    return {
        f"{group}/{name}": row[name]
        for group, names in _GROUPS.items()
        for name in names
        if row.get(name) is not None
    }


class TensorBoard:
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
        values = [{"tag": tag, "simple_value": value} for tag, value in _scalars(row).items()]
        self._write(step=row["step"], summary={"value": values})

    def _write(self, **fields: Any) -> None:
        self._writer.write(self._new_event(wall_time=time.time(), **fields).SerializeToString())
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class Wandb:
    """Logs all starts of a run to one W&B run. Once it has begun, no failure stops training."""

    def __init__(self, folder: Path, first_step: int, config: TrainConfig) -> None:
        import wandb

        id_file = folder / "wandb" / "run-id"
        if not (first_step and id_file.is_file()):
            with atomic_file(id_file) as file:
                file.write(uuid.uuid4().hex[:12].encode())
        try:
            self._run: Any = wandb.init(
                id=id_file.read_text(),
                resume="allow",
                dir=folder,
                project=os.environ.get("WANDB_PROJECT", "dflash"),
                name=os.environ.get("WANDB_NAME", folder.resolve().name),
                reinit="create_new",  # the calling program may have a run of its own
                settings=wandb.Settings(console="off"),
            )
        except wandb.Error as error:
            remedy = "Run `wandb login`, or set WANDB_MODE=offline"
            raise InputError(f"cannot start --wandb: {one_line(error)}. {remedy}") from error
        self._run.config.update(stored_settings(config), allow_val_change=True)
        # W&B's own step never goes back, as ours does after a crash.
        self._run.define_metric("*", step_metric="step")

    def add(self, row: dict[str, Any]) -> None:
        self._call("log", {"step": row["step"], **_scalars(row)})

    def close(self) -> None:
        self._call("finish")

    def _call(self, method: str, *arguments: object) -> None:
        try:
            if self._run is not None:
                getattr(self._run, method)(*arguments)
        except Exception as error:  # its service is another process, which may die
            self._run = None
            _log.warning("W&B failed, so only metrics.jsonl has later steps: %s.", one_line(error))
