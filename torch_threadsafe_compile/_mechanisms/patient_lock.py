"""A lock that cannot hang a program which would have finished without it."""

import collections
import itertools
import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any, NamedTuple

from .edits import hide_from_dynamo
from .stacks import format_frames, frames_of
from .threads import after_fork, is_stdlib, is_within, module_of

log = logging.getLogger("torch_threadsafe_compile")

# A holder that gets nowhere for this long is taken to be waiting for another thread.
STALL_SECONDS = 10.0
LONG_WAIT_SECONDS = 30.0
_USUAL_LONG_WAITS = 10  # a compile that gets somewhere may take this many times as long
_LOOKS = 40  # at the holder in that time
_KNOWN_SITE_LOOKS = 3  # where a holder has stalled before
_POLLING_LOOP_LINES = 4
_TRACERS = ("torch._", "torch.fx", "torch.export", "torch.utils._", "sympy")
_BUILDERS = ("torch._inductor", "torch.utils.file_baton", "filelock", "triton")

_Line = tuple[CodeType, int]


class _Look(NamedTuple):
    """What a holder is doing, judged by its innermost frame outside the standard library."""

    stack: tuple[_Line, ...]
    traces: bool
    builds: bool  # that is slow, but waits for no thread which needs a lock of ours
    waits_at: _Line | None  # set if it is waiting for another thread


class PatientLock:
    """A re-entrant lock that a waiter may share with a stalled holder.

    Stock torch lets traced code wait for a worker that traces too. A strict lock would hang there.
    `_changed` guards every attribute.
    """

    def __init__(self, purpose: str) -> None:
        self._purpose = purpose
        self._changed = threading.Condition()
        self._depths: dict[int, int] = {}
        self._waiters = self._releases = 0
        self._reported = (-1, logging.NOTSET)  # for which hold, by `_releases`, and at what level
        self._sites: set[_Line] = set()  # where holders have stalled
        self._stalled: set[int] = set()  # holders that have, since they took the lock
        _locks.add(self)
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
                self._stalled.discard(me)
                self._releases += 1
                self._changed.notify_all()
            return not self._depths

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
        history: collections.deque[list[_Look]] = collections.deque(maxlen=_LOOKS)
        look_at = began = hold_seen_at = time.monotonic()
        while self._depths:
            looks = {holder: _look_at(holder) for holder in self._depths}
            looks = {h: look for h, look in looks.items() if look.traces or h not in self._stalled}
            if looks and time.monotonic() >= look_at:
                look_at = time.monotonic() + STALL_SECONDS / _LOOKS
                history.append(list(looks.values()))
            is_stalled = not looks or self._is_stalled(list(history))
            if is_stalled and may_share():
                self._note_stall(looks)
                return
            if (waited := time.monotonic() - began) > LONG_WAIT_SECONDS:
                is_usual = time.monotonic() - hold_seen_at < _USUAL_LONG_WAITS * LONG_WAIT_SECONDS
                self._report_once(waited, is_usual and not is_stalled)
            releases = self._releases
            self._changed.wait(STALL_SECONDS / _LOOKS)
            if self._releases != releases:  # a queue that moves is no stall, however long it is
                history.clear()
                hold_seen_at = time.monotonic()

    def _report_once(self, waited: float, is_usual: bool) -> None:
        level = logging.INFO if is_usual else logging.WARNING
        if self._reported < (self._releases, level):
            self._reported = self._releases, level
            report_long_wait(self._purpose, self._depths, waited, level)

    def _is_stalled(self, history: list[list[_Look]]) -> bool:
        latest = [look for looks in history[-_KNOWN_SITE_LOOKS:] for look in looks]
        if len(history) >= _KNOWN_SITE_LOOKS and {look.waits_at for look in latest} <= self._sites:
            return True
        looks = [look for looks in history for look in looks]
        if len(history) < _LOOKS or any(look.builds for look in looks):
            return False
        stands_still = len({look.stack for look in looks}) <= _POLLING_LOOP_LINES
        return stands_still or not any(look.traces for look in looks)

    def _note_stall(self, looks: dict[int, _Look]) -> None:
        if any(look.waits_at not in self._sites for look in looks.values()):
            log.warning(
                "A thread that holds the lock for %s is getting nowhere, so this thread goes "
                "ahead beside it, and the two share that state. To avoid this, do not wait for "
                "other threads there. The stalled thread is at:\n%s",
                self._purpose,
                _format(looks),
            )
        self._sites |= {look.waits_at for look in looks.values() if look.waits_at}
        self._stalled |= looks.keys()

    def _forget_other_threads(self) -> None:
        self._changed, self._waiters = threading.Condition(), 0
        self._stalled.clear()
        me = threading.get_ident()
        self._depths = {me: self._depths[me]} if me in self._depths else {}


def report_long_wait(
    purpose: str, holders: Iterable[int], waited: float | None = None, level: int = logging.WARNING
) -> None:
    log.log(
        level,
        "This thread has waited %.0f s for the lock for %s, and goes on waiting. That is normal "
        "beside a long compile. The holder is at:\n%s",
        waited or LONG_WAIT_SECONDS,
        purpose,
        _format(holders),
    )


def _format(threads: Iterable[int]) -> str:
    return "".join(format_frames(frames_of(thread)[:20]) for thread in threads)


def _look_at(thread: int) -> _Look:
    frames = frames_of(thread)
    stack = tuple((frame.f_code, frame.f_lineno) for frame in frames)
    modules = list(map(module_of, frames))
    in_stdlib = list(itertools.takewhile(is_stdlib, modules))
    if len(in_stdlib) == len(modules):
        return _Look(stack, traces=False, builds=False, waits_at=None)
    module = modules[len(in_stdlib)]
    imports = any("importlib" in name for name in in_stdlib[:1])
    return _Look(
        stack,
        traces=module.startswith(_TRACERS) and not imports,
        builds="subprocess" in in_stdlib or (is_within(module, _BUILDERS) and not imports),
        waits_at=stack[len(in_stdlib)] if "threading" in in_stdlib else None,
    )


def _forget_other_threads() -> None:
    for lock in _locks:
        lock._forget_other_threads()


_locks: "weakref.WeakSet[PatientLock]" = weakref.WeakSet()
after_fork(_forget_other_threads)
