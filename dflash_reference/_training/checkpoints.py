"""Checkpoints, written beside training. They are JSON and safetensors, so they hold no code."""

import dataclasses
import json
import logging
import re
import shutil
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from .._base.errors import InputError, one_line, writing
from .._base.files import UNFINISHED, new_folder, remove_folder, write_json
from .._base.heartbeat import start_thread, wait_until
from .._base.migrations import migrate_checkpoint
from .._base.tensor_files import HostTensor, crc32_of, write_safetensors
from .._concurrency.threads import join_briefly
from .._settings.training import KEEP_CHECKPOINTS, SAVE_MINUTES, TrainConfig

_log = logging.getLogger(__name__)

FORMAT_VERSION = 3
_RECORD_FILE, _STATE_FILE = "checkpoint.json", "state.safetensors"
THREAD_NAME = "checkpoint"
_DEFAULT_SECONDS_BETWEEN = SAVE_MINUTES * 60
_NOTICEABLE_SECONDS = 5.0


@dataclass(frozen=True)
class Record:
    """A checkpoint's metadata. It needs no data position, which follows from step and seed."""

    step: int
    elapsed_seconds: float
    settings: dict[str, Any]  # by field of `TrainConfig`
    inputs: dict[str, Any]  # a fingerprint of the data, and of each part of the target
    drafter: dict[str, Any]  # by field of `DrafterConfig`


class _Damaged(Exception):
    """A checkpoint is torn or changed. The message says how."""


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.last_good: Path | None = None
        self._damaged: list[Path] = []

    def _listed(self) -> list[tuple[int, Path]]:
        names = (re.fullmatch(r"step-(\d+)", path.name) for path in self._folder.glob("*"))
        return sorted((int(name[1]), self._folder / name[0]) for name in names if name)

    def find_newest_whole(self) -> Record | None:
        for step, folder in reversed(self._listed()):
            try:
                record = _read_record(folder, step)
            except _Damaged as damage:
                _log.error("The checkpoint %s is damaged, and is passed over: %s.", folder, damage)
                self._damaged.append(folder)
            except OSError as error:  # it may be whole, so nothing must replace it
                raise InputError(f"cannot read the checkpoint {folder}: {error.strerror}") from None
            else:
                self.last_good = folder
                return record
        return None

    def load_state(self) -> dict[str, Tensor]:
        assert self.last_good
        try:
            return load_file(self.last_good / _STATE_FILE)
        except SafetensorError as error:
            raise InputError(
                f"cannot load the checkpoint {self.last_good}: {one_line(error)}. Move it away"
            ) from None

    def tidy(self, metrics: Path) -> None:
        """Delete unfinished checkpoints. Set damaged ones aside with the metrics, for repair."""
        with writing(f"to {self._folder}"):
            for folder in self._folder.glob(f"step-*{UNFINISHED}"):
                shutil.rmtree(folder)
            for folder in self._damaged:
                remove_folder(aside := folder.with_name(f"{folder.name}.damaged"))
                if metrics.is_file():
                    shutil.copy(metrics, folder)
                folder.rename(aside)

    def write(self, record: Record, state: Mapping[str, HostTensor], keep: int) -> None:
        """Write a checkpoint, and only then delete all but the newest `keep`."""
        for name, tensor in state.items():
            if not all(np.isfinite(piece.numpy()).all() for piece in tensor.pieces):
                raise FloatingPointError(
                    f"{name} is not finite after step {record.step}: lower --learning-rate"
                )
        folder = self._folder / f"step-{record.step:08}"
        with writing(f"the checkpoint {folder}"):
            with new_folder(folder) as partial:
                checksum = write_safetensors(partial / _STATE_FILE, state)
                document = {"format_version": FORMAT_VERSION, **dataclasses.asdict(record)}
                write_json(partial / _RECORD_FILE, {**document, "state_crc32": checksum})
            self.last_good = folder
            for _, old in self._listed()[:-keep]:
                remove_folder(old)


def _read_record(folder: Path, step: int) -> Record:
    try:
        document = json.loads((folder / _RECORD_FILE).read_bytes())
        if document["format_version"] <= FORMAT_VERSION:
            document = migrate_checkpoint(document)
            record = Record(*(document[field.name] for field in dataclasses.fields(Record)))
            if record.step != step:
                raise _Damaged(f"{_RECORD_FILE} is of step {record.step}")
            if crc32_of(folder / _STATE_FILE) != document["state_crc32"]:
                raise _Damaged(f"{_STATE_FILE} is torn or changed, as its checksum is wrong")
            return record
    except FileNotFoundError as error:
        raise _Damaged(f"{Path(error.filename).name} is missing") from None
    except (ValueError, KeyError, TypeError) as error:
        raise _Damaged(f"{_RECORD_FILE} is torn or changed ({one_line(error)})") from None
    raise InputError(f"a newer release wrote the checkpoint {folder}: upgrade this package")


class Checkpointer:
    """Saves in the background, for the main thread. Memory holds one snapshot at most."""

    def __init__(self, checkpoints: Checkpoints, config: TrainConfig, first_step: int) -> None:
        self._checkpoints, self._every = checkpoints, config.save_every
        self._keep = config.keep_checkpoints or KEEP_CHECKPOINTS
        self.saved_step, self._last_time = first_step, time.monotonic()
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None
        self._has_warned = False

    def is_due(self, step: int) -> bool:
        if self._every is None:
            return time.monotonic() - self._last_time >= _DEFAULT_SECONDS_BETWEEN
        return self._every > 0 and step % self._every == 0

    def start(self, record: Record, snapshot: Callable[[], Mapping[str, HostTensor]]) -> None:
        asked = time.monotonic()
        self.finish()
        self._last_time = time.monotonic()
        if (waited := self._last_time - asked) > _NOTICEABLE_SECONDS and not self._has_warned:
            self._has_warned = True
            _log.warning("Training waited %.0f s for the disk: raise --save-every.", waited)
        state = snapshot()

        def write() -> None:
            try:
                self._checkpoints.write(record, state, self._keep)
                self.saved_step = record.step
            except BaseException as error:
                error.add_note(f"Raised in thread {THREAD_NAME}.")
                self._failure = error

        self._thread = start_thread(THREAD_NAME, write).thread

    def check(self) -> None:
        """Raise the failure of a write, once."""
        if failure := self._failure:
            self._failure = None
            raise failure

    def abandon(self) -> None:
        join_briefly([self._thread] if self._thread else [])

    def finish(self) -> None:
        if thread := self._thread:
            wait_until(lambda seconds: thread.join(seconds) or not thread.is_alive())  # type: ignore[func-returns-value]
        self.check()
