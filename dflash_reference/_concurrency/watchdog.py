"""Notices a thread that makes no progress."""

import collections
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
        self._still: collections.Counter[Heartbeat] = collections.Counter()  # ticks without a beat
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
        heartbeats = list(self.heartbeat.watched)
        beats = {heartbeat: heartbeat.beats for heartbeat in heartbeats}
        self._still = collections.Counter(
            {
                each: self._still[each] + 1
                for each in heartbeats
                if self._beats.get(each) == beats[each]
            }
        )
        self._beats = beats
        # A thread that waits for another is not the one that is stuck.
        suspects = {
            heartbeat: self._still[heartbeat]
            for heartbeat in heartbeats
            if not heartbeat.is_waiting
        }
        ticks = set(suspects.values()) or {min(self._still[heartbeat] for heartbeat in heartbeats)}
        stalled = [
            heartbeat.thread.name for heartbeat, still in suspects.items() if still >= _TICKS
        ]
        if _TICKS in ticks:
            _log.warning("%s.\n%s", self._describe(stalled, 1), _all_stacks())
        if _END * _TICKS in ticks:
            self.heartbeat.interruption = Stalled(stalled, self._describe(stalled, _END))
        if self._still[self.heartbeat] == _EXIT * _TICKS and not self.heartbeat.is_waiting:
            _log.error("The main thread is stuck too, so the process exits. --resume continues.")
            os._exit(1)

    def _describe(self, stalled: list[str], periods: int) -> str:
        who = (
            " and ".join(stalled) or "Every thread waits, perhaps for another process, and the run"
        )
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
    """The watchdog needs the interpreter's lock, which a hung call may hold. This does not.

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
