"""A lock that cannot hang a program which would have finished without it."""

import logging
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterable
from types import CodeType, FrameType
from typing import Any

from ._edits import hide_from_dynamo
from ._threads import after_fork, module_of

log = logging.getLogger(__package__)

# A holder that gets nowhere for this long is taken to be waiting for another thread.
STALL_SECONDS = 10.0
LONG_WAIT_SECONDS = 30.0
_LOOKS = 40  # at the holder in that time
_KNOWN_SITE_LOOKS = 2  # where a holder has stalled before
_POLLING_LOOP_LINES = 4
_BUILDS_KERNELS = ("torch._inductor", "triton.compiler", "triton.runtime.build")

_Line = tuple[CodeType, int]


class PatientLock:
    """A re-entrant lock that a waiter may share with a stalled holder.

    Stock torch lets traced code wait for a worker that traces too. A strict lock would hang there.
    `_changed` guards every attribute.
    """

    def __init__(self, purpose: str) -> None:
        self._purpose = purpose
        self._changed = threading.Condition()
        self._depths: dict[int, int] = {}
        self._waiters = 0
        self._stall_sites: set[_Line] = set()
        self._has_stalled = False
        _locks.add(self)
        if "torch._C" in sys.modules:
            hide_from_dynamo(PatientLock.acquire, PatientLock.release, with_callees=True)
            hide_from_dynamo(PatientLock.__enter__, PatientLock.__exit__, PatientLock.around)

    def acquire(self, *, wait: bool = True, may_share: Callable[[], bool] = lambda: True) -> None:
        me = threading.get_ident()
        with self._changed:
            if wait and me not in self._depths:
                self._waiters += 1
                try:
                    self._wait(may_share)
                finally:
                    self._waiters -= 1
            self._depths[me] = self._depths.get(me, 0) + 1

    def release(self) -> bool:
        """Return whether nobody holds the lock now."""
        me = threading.get_ident()
        with self._changed:
            self._depths[me] -= 1
            if not self._depths[me]:
                del self._depths[me]
            if self._depths:
                return False
            self._has_stalled = False
            self._changed.notify_all()
            return True

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *_exception: object) -> None:
        self.release()

    def around(self, function: Callable[..., Any], _self: object, args: Any, kwargs: Any) -> Any:
        """A wrapt wrapper that holds the lock for each call."""
        with self:
            return function(*args, **kwargs)

    def is_mine(self) -> bool:
        return threading.get_ident() in self._depths

    def run_if_idle(self, action: Callable[[], None]) -> None:
        with self._changed:
            if not self._depths and not self._waiters:
                action()

    def _wait(self, may_share: Callable[[], bool]) -> None:
        report_at = time.monotonic() + LONG_WAIT_SECONDS
        seen: list[tuple[_Line, ...]] = []
        while not self._changed.wait_for(lambda: not self._depths, STALL_SECONDS / _LOOKS):
            frames = _frames_of(self._depths)
            stack = [caller for frame in frames for caller, _ in traceback.walk_stack(frame)]
            seen = [*seen[1 - _LOOKS :], tuple((frame.f_code, frame.f_lineno) for frame in stack)]
            if self._is_stalled(stack, seen) and may_share():
                if not self._stall_sites & _site(stack):
                    log.warning(
                        "A thread that holds the lock for %s is getting nowhere, so this thread "
                        "goes ahead beside it, and the two share that state. To avoid this, do "
                        "not wait for other threads there. The stalled thread is at:\n%s",
                        self._purpose,
                        _format(frames),
                    )
                self._stall_sites |= _site(stack)
                self._has_stalled = True
                return
            if time.monotonic() > report_at:
                report_at = float("inf")
                report_long_wait(self._purpose, self._depths)

    def _is_stalled(self, stack: list[FrameType], seen: list[tuple[_Line, ...]]) -> bool:
        if _builds_kernels(stack):
            return False
        if self._stall_sites & _site(stack):
            return len(seen) >= _KNOWN_SITE_LOOKS
        looks = _LOOKS // 4 if self._has_stalled else _LOOKS
        return len(seen) >= looks and len(set(seen[-looks:])) <= _POLLING_LOOP_LINES

    def _forget_other_threads(self) -> None:
        self._changed, self._waiters = threading.Condition(), 0
        me = threading.get_ident()
        self._depths = {me: self._depths[me]} if me in self._depths else {}


def report_long_wait(purpose: str, holders: Iterable[int]) -> None:
    log.warning(
        "This thread has waited %.0f s for the lock for %s, and goes on waiting. That is normal "
        "beside a long compile. The holder is at:\n%s",
        LONG_WAIT_SECONDS,
        purpose,
        _format(_frames_of(holders)),
    )


def _frames_of(threads: Iterable[int]) -> list[FrameType]:
    frames = sys._current_frames()
    return [frames[thread] for thread in threads if thread in frames]


def _format(frames: list[FrameType]) -> str:
    return "".join(line for frame in frames for line in traceback.format_stack(frame, 20))


def _site(stack: list[FrameType]) -> set[_Line]:
    """The innermost line outside the standard library, if there is one."""
    for frame in stack:
        if module_of(frame).partition(".")[0] not in sys.stdlib_module_names:
            return {(frame.f_code, frame.f_lineno)}
    return set()


def _builds_kernels(stack: list[FrameType]) -> bool:
    """That is slow, but waits for no thread which needs a lock of ours."""
    if stack and "importlib" in stack[0].f_code.co_filename:
        return False
    return any(module_of(frame).startswith(_BUILDS_KERNELS) for frame in stack)


def _forget_other_threads() -> None:
    for lock in _locks:
        lock._forget_other_threads()


_locks: "weakref.WeakSet[PatientLock]" = weakref.WeakSet()
after_fork(_forget_other_threads)
