"""A fair lock that cannot hang a program which would have finished without it."""

import collections
import itertools
import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any, NamedTuple

from . import tasks
from .block import Block, Steps
from .counters import log, waiting
from .edits import hide_from_dynamo
from .stacks import format_frames, frames_of
from .threads import after_fork, is_stdlib, is_within, module_of, on_start

# A holder that stands idle for this long is taken to be waiting for another thread.
STALL_SECONDS = 10.0
LONG_WAIT_SECONDS = 30.0
_USUAL_LONG_WAITS = 10  # a compile that gets somewhere may take this many times as long
_LOOKS = 40  # at the holder in that time
_KNOWN_SITE_LOOKS = 3  # where a holder has stalled before
_POLLING_LOOP_LINES = 4
_IDLE_SHARE = 0.05  # of one core
_TRACERS = ("torch._", "torch.fx", "torch.export", "torch.utils._", "sympy")
_BUILDERS = ("torch._inductor", "torch.utils.file_baton", "filelock", "triton")

_Line = tuple[CodeType, int]


class Hold:
    """One claim on a lock. Holds with equal keys share it, unless the key is None."""

    has_stalled = has_workers = False

    def __init__(self, key: object = None) -> None:
        self.key: Any = key
        self.thread = threading.get_ident()
        self.wake = threading.Lock()
        # Only the thread itself can ask safely, and only on Linux.
        find_clock = getattr(time, "pthread_getcpuclockid", None)
        self._clock = find_clock(self.thread) if find_clock else None

    def cpu_seconds(self) -> float:
        try:
            return 0.0 if self._clock is None else time.clock_gettime(self._clock)
        except OSError:  # the thread has ended
            return 0.0


class _StackSample(NamedTuple):
    """What a holder is doing, judged by its innermost frame outside the standard library."""

    stack: tuple[_Line, ...]
    traces: bool
    builds: bool  # that is slow, but waits for no thread which needs a lock of ours
    waits_at: _Line | None  # set if it is waiting for another thread


class _Watch:
    """What a waiter has seen of one set of holders."""

    def __init__(self, holds: list[Hold]) -> None:
        self.holds, self.began = holds, time.monotonic()
        self.history: collections.deque[list[_StackSample]] = collections.deque(maxlen=_LOOKS)
        self._clocks: collections.deque[tuple[float, float]] = collections.deque(maxlen=_LOOKS)
        self._moved_at = self.began

    def add(self, looks: list[_StackSample]) -> None:
        self.history.append(looks)
        self._clocks.append((time.monotonic(), sum(hold.cpu_seconds() for hold in self.holds)))

    def is_stalled(self, known_sites: set[_Line]) -> bool:
        recent = list(self.history)[-_KNOWN_SITE_LOOKS:]
        sites = {look.waits_at for looks in recent for look in looks}
        if len(recent) == _KNOWN_SITE_LOOKS and sites <= known_sites:
            return True
        looks = [look for looks in self.history for look in looks]
        if len(self.history) < _LOOKS or any(look.builds for look in looks):
            return False
        if all(hold.has_workers for hold in self.holds) and not any(it.traces for it in looks):
            return True  # it may keep busy until they are done
        (began, cpu_before), (now, cpu) = self._clocks[0], self._clocks[-1]
        if len({look.stack for look in looks}) > _POLLING_LOOP_LINES * len(self.holds):
            self._moved_at = now
            return False
        spins = now - self._moved_at > _USUAL_LONG_WAITS * LONG_WAIT_SECONDS
        return spins or cpu - cpu_before <= _IDLE_SHARE * (now - began)


class FairLock(Block):
    """A re-entrant lock, granted in order of arrival, that a waiter shares to break a deadlock.

    Stock torch lets traced code wait for a worker that traces too. A strict lock would hang there.
    `_mutex` guards every attribute.
    """

    _looks_at_a_cycle = 1  # of the locks in a cycle, the one that takes fewest gives way

    def __init__(self, purpose: str) -> None:
        super().__init__(self.holding)
        self._purpose = purpose
        self._mutex = threading.RLock()
        self._holds: list[Hold] = []
        self._waiters: list[Hold] = []
        self._reported: tuple[list[Hold], int] = ([], logging.NOTSET)
        self._sites: set[_Line] = set()  # where holders have stalled
        _locks.add(weakref.ref(self, _locks.discard))
        hide_from_dynamo(FairLock.acquire, FairLock.release, with_callees=True)
        hide_from_dynamo(Hold.__init__, FairLock.holding, Block.around)

    def holding(self, key: object = None, *, wait: bool = True) -> Steps:
        hold = Hold(key)
        try:
            self.acquire(hold, wait=wait)
            yield
        finally:
            try:
                self.release(hold)
            except BaseException:  # Ctrl-C
                self.release(hold)
                raise

    def acquire(self, hold: Hold, *, wait: bool = True) -> None:
        """Whatever this raises, `release` must follow."""
        with self._mutex:
            if not wait or (not self._waiters and self._fits(hold)) or self.is_mine():
                self._holds.append(hold)
                return
            hold.wake.acquire(blocking=False)
            self._waiters.append(hold)
        try:
            _waiting[hold.thread] = self, hold
            with waiting(self._purpose, (other.thread for other in self.holds())):
                self._wait(hold)
        finally:
            _waiting.pop(hold.thread, None)

    def release(self, hold: Hold) -> bool:
        """Return whether nobody holds the lock now. Any thread may call it, and more than once."""
        with self._mutex:
            for holds in (self._holds, self._waiters):
                if hold in holds:
                    holds.remove(hold)
            self._admit()
            return not self._holds

    def change_key(self, hold: Hold, key: object, *, wait: bool = True) -> None:
        """A sole holder keeps the lock. One of several queues again."""
        with self._mutex:
            hold.key = key
            if hold in self._holds and (not wait or len(self._holds) == 1):
                self._admit()
                return
            self.release(hold)
        self.acquire(hold, wait=wait)

    def is_mine(self) -> bool:
        me = threading.get_ident()
        return any(hold.thread == me for hold in self.holds())

    def holds(self) -> list[Hold]:
        return self._holds.copy()

    def keys(self) -> list[Any]:
        with self._mutex:
            return [hold.key for hold in self._holds]

    def run_if_idle(self, action: Callable[[], None]) -> None:
        with self._mutex:
            if not self._holds and not self._waiters:
                action()

    def _fits(self, hold: Hold) -> bool:
        return all(hold.key is not None and hold.key == other.key for other in self._holds)

    def _may_share(self, _hold: Hold) -> bool:
        return True

    def _admit(self) -> None:
        while self._waiters and self._fits(self._waiters[0]):
            self._grant(self._waiters[0])

    def _grant(self, hold: Hold) -> None:
        # No call comes between these, and so no signal.
        self._holds += [hold]
        self._waiters = self._waiters[1:]
        hold.wake.release()

    def _wait(self, hold: Hold) -> None:
        """Return once the lock is granted, or to break a deadlock."""
        began, watch = time.monotonic(), _Watch([])
        while hold not in self._holds:
            if (blockers := self._blockers(hold)) != watch.holds:
                watch = _Watch(blockers)  # a queue that moves is no stall, however long it is
            looks = {it: _look_at(it.thread) for it in blockers}
            looks = {it: look for it, look in looks.items() if not _is_still_stalled(it, look)}
            watch.add(list(looks.values()))
            if blockers:
                is_stalled = not looks or watch.is_stalled(self._sites)
            else:
                is_stalled = len(watch.history) > self._looks_at_a_cycle
            if is_stalled and self._go_ahead(hold, blockers, looks):
                return
            if (waited := time.monotonic() - began) > LONG_WAIT_SECONDS:
                is_usual = time.monotonic() - watch.began < _USUAL_LONG_WAITS * LONG_WAIT_SECONDS
                self._report_once(waited, is_usual and not is_stalled)
            hold.wake.acquire(timeout=STALL_SECONDS / _LOOKS)

    def _blockers(self, hold: Hold) -> list[Hold]:
        """The holders, or for one that waits for a lock of ours, that lock's. None in a cycle."""
        found, locks, seen = [], [self], {hold.thread}
        for lock in locks:
            for other in lock.holds():
                if other.thread in seen:
                    continue
                seen.add(other.thread)
                awaited, claim = _waiting.get(other.thread, (lock, other))
                if claim in awaited._waiters:
                    locks.append(awaited)
                else:
                    found.append(other)
        return found

    def _go_ahead(self, hold: Hold, blockers: list[Hold], looks: dict[Hold, _StackSample]) -> bool:
        with self._mutex:
            if hold in self._holds:
                return True
            if blockers != self._blockers(hold) or not self._may_share(hold):
                return False
            is_new = not blockers or any(it.waits_at not in self._sites for it in looks.values())
            is_news = is_new and not self._fits(hold)
            self._sites |= {look.waits_at for look in looks.values() if look.waits_at}
            for other in looks:
                other.has_stalled = True
            holders = {other.thread for other in self._holds}
            self._waiters.sort(key=lambda waiter: waiter is not hold)
            self._grant(hold)
        if is_news:
            log.warning(
                "A thread that holds the lock for %s is stalled, so this thread goes "
                "ahead beside it, and the two share that state. To avoid this, do not wait for "
                "other threads there. The stalled thread is at:\n%s",
                self._purpose,
                _format(holders),
            )
        return True

    def _report_once(self, waited: float, is_usual: bool) -> None:
        level = logging.INFO if is_usual else logging.WARNING
        with self._mutex:
            oldest = self._holds[:1]
            if self._reported[0] == oldest and self._reported[1] >= level:
                return
            self._reported = oldest, level
        report_long_wait(self._purpose, {hold.thread for hold in self.holds()}, waited, level)

    def _forget_other_threads(self) -> None:
        self._mutex, self._waiters = threading.RLock(), []
        self._holds = [hold for hold in self._holds if hold.thread == threading.get_ident()]


class PlainLock(FairLock):
    """For work that waits for no other thread, and so is never shared."""

    def _may_share(self, _hold: Hold) -> bool:
        return False


class StrictLock(FairLock):
    """For state that would crash or give wrong results if shared. A deadlock raises an error."""

    _looks_at_a_cycle = 8  # more than any lock that can give way

    def __init__(self, purpose: str) -> None:
        super().__init__(purpose)
        self._taken: weakref.WeakKeyDictionary[Hold, tuple[tasks.Task, int]]
        self._taken = weakref.WeakKeyDictionary()  # by which task, and when

    def acquire(self, hold: Hold, *, wait: bool = True) -> None:
        super().acquire(hold, wait=wait)
        self._taken[hold] = tasks.current().worker, next(tasks.ticks)

    def _may_share(self, hold: Hold) -> bool:
        if self._fits(hold):  # only the queue is in its way
            return True
        if all(map(self._waits_for_me, self._blockers(hold))):
            raise RuntimeError(
                f"Deadlock: only one thread at a time can use {self._purpose}, and the thread that "
                "does is waiting for this one. End its block first. It is at:\n"
                + _format(other.thread for other in self._holds)
            )
        return False

    def _waits_for_me(self, hold: Hold) -> bool:
        """Whether it joins this thread, or waits without a timeout since it started this task."""
        frames = frames_of(hold.thread)
        waits = list(itertools.takewhile(lambda it: module_of(it) == "threading", frames))
        if not waits or waits[-1].f_locals.get("timeout", 0) is not None:
            return False
        if waits[-1].f_code.co_name == "join":
            return waits[-1].f_locals["self"] is threading.current_thread()
        holder, taken = self._taken.get(hold, (None, 0))
        lineage = itertools.pairwise(tasks.current().lineage())
        return any(parent.worker is holder and task.began > taken for task, parent in lineage)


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


def _is_still_stalled(hold: Hold, look: _StackSample) -> bool:
    return hold.has_stalled and not look.traces and (hold.has_workers or bool(look.waits_at))


def _look_at(thread: int) -> _StackSample:
    frames = frames_of(thread)
    stack = tuple((frame.f_code, frame.f_lineno) for frame in frames)
    modules = list(map(module_of, frames))
    in_stdlib = list(itertools.takewhile(is_stdlib, modules))
    if len(in_stdlib) == len(modules):
        return _StackSample(stack, traces=False, builds=False, waits_at=None)
    module = modules[len(in_stdlib)]
    imports = any("importlib" in name for name in in_stdlib[:1])
    return _StackSample(
        stack,
        traces=module.startswith(_TRACERS) and not imports,
        builds="subprocess" in in_stdlib or (is_within(module, _BUILDERS) and not imports),
        waits_at=stack[len(in_stdlib)] if "threading" in in_stdlib else None,
    )


def _all_locks() -> list[FairLock]:
    return [lock for reference in _locks.copy() if (lock := reference())]


def _note_worker() -> None:
    for lock in _all_locks():
        for hold in lock._holds and lock.holds():  # every thread start comes here
            hold.has_workers |= hold.thread == threading.get_ident()


def _forget_other_threads() -> None:
    _waiting.clear()
    for lock in _all_locks():
        lock._forget_other_threads()


_locks: "set[weakref.ref[FairLock]]" = set()  # a `WeakSet` cannot be copied while it grows
_waiting: dict[int, tuple[FairLock, Hold]] = {}
on_start.append(_note_worker)
after_fork(_forget_other_threads)
