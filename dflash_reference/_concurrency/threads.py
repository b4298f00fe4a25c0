"""Threads that live and die together."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Self

from .._base.heartbeat import Heartbeat, start_thread
from .ordered_queue import Closed

_log = logging.getLogger(__name__)

# How long a failed run waits for threads that are inside a compile or a long kernel.
_JOIN_TIMEOUT_SECONDS = 3.0


class ThreadGroup:
    """A `with` block that owns threads. The first failure stops them all and leaves the block.

    `wake_all` must make every thread's waits raise `Closed`.
    """

    def __init__(self, wake_all: Callable[[], None]) -> None:
        self._wake_all = wake_all
        self._heartbeats: list[Heartbeat] = []
        self._failures: list[BaseException] = []

    def start(self, name: str, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except BaseException as error:
                error.add_note(f"Raised in thread {name}.")
                self._failures.append(error)
                self._wake_all()

        self._heartbeats.append(start_thread(name, run))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is None and not self._failures:
            for heartbeat in self._heartbeats:
                heartbeat.thread.join()
        else:
            self._wake_all()
            for heartbeat in self._heartbeats:
                heartbeat.interruption = Closed()
            join_briefly([heartbeat.thread for heartbeat in self._heartbeats])
        if self._failures and (error is None or isinstance(error, Closed)):
            # A thread that was woken by the failure may have ended before the one that failed.
            cause = min(self._failures, key=lambda failure: isinstance(failure, Closed))
            raise cause from cause.__cause__


def join_briefly(threads: list[threading.Thread]) -> None:
    """Wait a few seconds for threads to end, and warn of those that do not."""
    deadline = time.monotonic() + _JOIN_TIMEOUT_SECONDS
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    if busy := [thread.name for thread in threads if thread.is_alive()]:
        _log.warning("Still busy, and will end after the current call: %s", ", ".join(busy))
