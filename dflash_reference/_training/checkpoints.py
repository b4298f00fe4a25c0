"""Checkpoints, written beside training. They are JSON and safetensors, so they hold no code."""

import dataclasses
import logging
import shutil
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from .._base.errors import InputError, one_line, writing
from .._base.files import UNFINISHED, new_folder, remove_folder, write_json
from .._base.heartbeat import start_thread, wait_until
from .._base.tensor_files import HostTensor, write_safetensors
from .._concurrency.threads import join_briefly
from .._formats.checkpoint import (
    FORMAT_VERSION,
    RECORD_FILE,
    STATE_FILE,
    list_checkpoints,
    newest_whole,
)
from .._formats.checkpoint import Record as Record
from .._settings.training import KEEP_CHECKPOINTS, SAVE_MINUTES, TrainConfig

_log = logging.getLogger(__name__)

THREAD_NAME = "checkpoint"
_DEFAULT_SECONDS_BETWEEN = SAVE_MINUTES * 60
_NOTICEABLE_SECONDS = 5.0


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.last_good: Path | None = None
        self._damaged: list[Path] = []

    def find_newest_whole(self) -> Record | None:
        self.last_good, record = newest_whole(self._folder, self._damaged) or (None, None)
        return record

    def load_state(self) -> dict[str, Tensor]:
        assert self.last_good
        try:
            return load_file(self.last_good / STATE_FILE)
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
                checksum = write_safetensors(partial / STATE_FILE, state)
                document = {"format_version": FORMAT_VERSION, **dataclasses.asdict(record)}
                write_json(partial / RECORD_FILE, {**document, "state_crc32": checksum})
            self.last_good = folder
            for _, old in list_checkpoints(self._folder)[:-keep]:
                remove_folder(old)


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
