"""Notices a thread that makes no progress."""

import contextlib
import faulthandler
import gc
import logging
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import Self

from .._base.errors import RunError
from .._base.heartbeat import Heartbeat

_log = logging.getLogger(__name__)

_TICKS = 20  # in the time after which a stall is reported
_END, _EXIT = 3, 4  # in units of that time


class Stalled(RunError, TimeoutError):
    def __init__(self, threads: list[str], cause: str) -> None:
        super().__init__(
            f"{cause}. Remedy: see the stacks above; if it is only slow, raise --stall-seconds"
        )
        self.threads = threads


class Watchdog:
    """Watches the thread that enters it, and the threads which that one starts.

    Time is counted in its own ticks, so a process that was suspended has not stalled.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.heartbeat = Heartbeat(threading.current_thread(), [])
        self._beats: dict[Heartbeat, int] = {}
        self._still: dict[Heartbeat, int] = {}  # ticks without a beat
        self._is_paused, self._ended = False, threading.Event()
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._stack.enter_context(self.heartbeat.taken())
        if self._seconds:
            thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
            thread.start()
            self._stack.callback(thread.join)
            self._stack.callback(self._ended.set)
        return self

    def __exit__(self, *_exception: object) -> None:
        self._stack.close()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def _watch(self) -> None:
        while not self._ended.wait(self._seconds / _TICKS):
            if not self._is_paused:
                self.tick()

    def tick(self) -> None:
        """Count each thread's ticks without a beat. On a stall, warn, end the run, then exit."""
        beats = {each: each.beats for each in list(self.heartbeat.watched)}
        silent = {each for each, count in beats.items() if self._beats.get(each) == count}
        still = {each: self._still[each] + 1 if each in silent else 0 for each in beats}
        self._beats, self._still = beats, still
        # A thread that waits for another is not the one that is stuck.
        suspects = [each for each in still if not each.is_waiting]
        ticks = {still[each] for each in suspects} or {min(still.values())}
        stalled = [each.thread.name for each in suspects if still[each] >= _TICKS]
        if _TICKS in ticks:
            _log.warning("%s.\n%s", self._describe(stalled, 1), _all_stacks())
        if _END * _TICKS in ticks:
            self.heartbeat.interruption = Stalled(stalled, self._describe(stalled, _END))
        if still.get(self.heartbeat) == _EXIT * _TICKS and not self.heartbeat.is_waiting:
            _log.error("The main thread is stuck too, so the process exits. --resume continues.")
            os._exit(1)

    def _describe(self, stalled: list[str], periods: int) -> str:
        everyone = "Every thread waits, perhaps for another process, and the run"
        who = " and ".join(stalled) or everyone
        return f"{who} stalled: no progress for {periods * self._seconds:g} s"


def _all_stacks() -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    # Python 3.11 can crash if it collects garbage while we read a running thread's frames.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return "\n".join(
            f"Thread {names.get(ident, ident)}:\n{''.join(traceback.format_stack(frame))}"
            for ident, frame in sys._current_frames().items()
        )
    finally:
        if was_collecting:
            gc.enable()


@contextlib.contextmanager
def stacks_if_frozen(seconds: float) -> Iterator[None]:
    """Dump all stacks if a hung call holds the GIL, without which the watchdog cannot run.

    A process has one such timer, so only a command may use it.
    """
    ended = threading.Event()

    def postpone() -> None:
        while seconds and not ended.wait(min(seconds / 2, 5)):
            faulthandler.dump_traceback_later(seconds, file=2)
        faulthandler.cancel_dump_traceback_later()

    thread = threading.Thread(target=postpone, name="freeze-timer", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
