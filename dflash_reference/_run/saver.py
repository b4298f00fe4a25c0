"""When to save, and the thread that writes while training goes on."""

import logging
import threading
import time
from collections.abc import Callable, Mapping

from .._config import TrainConfig
from .._runtime.pulse import start_thread, wait_until
from .._runtime.threads import join_briefly
from .._storage import HostTensor
from .checkpoints import Checkpoints, Record

_log = logging.getLogger(__name__)

THREAD_NAME = "checkpoint"
_DEFAULT_SECONDS_BETWEEN = 30 * 60
_DEFAULT_KEEP = 3
_NOTICEABLE_SECONDS = 5.0


class Saver:
    """For the main thread. Memory holds one copy of the state at most."""

    def __init__(self, checkpoints: Checkpoints, config: TrainConfig, first_step: int) -> None:
        self._checkpoints, self._every = checkpoints, config.save_every
        self._keep = config.keep_checkpoints or _DEFAULT_KEEP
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
