"""Which other threads there are, and whether they have run."""

import functools
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from types import FrameType

from .stacks import innermost_frames

_PATCH_CODE = (f"{__package__}.", "torch_threadsafe_compile._patches.", "wrapt.")
# Started by torch for its own ends, such as Inductor's pools. They run no code of the user's.
helpers: "weakref.WeakSet[threading.Thread]" = weakref.WeakSet()
on_start: list[Callable[[], None]] = []
_starts = 0
_settled_at = 0.0


def count_start() -> None:
    global _starts
    _starts += 1


def starts() -> int:
    """How many threads the user's code has started. One may come and go between two looks."""
    return _starts


def single_threaded() -> bool:
    """Whether the user's code runs in one thread, or in autograd's threads on its behalf."""
    threads = _users_threads(_starts, threading.active_count())
    return len(threads) == 1 and (
        threads[0].ident == threading.get_ident()
        or sys.modules["torch"]._C._current_graph_task_id() >= 0
    )


@functools.lru_cache(maxsize=1)
def _users_threads(_starts: int, _alive: int) -> list[threading.Thread]:
    """Warm calls ask, so the answer is kept until a thread starts or ends."""
    return [t for t in threading.enumerate() if t not in helpers and not _is_foreign(t)]


def _is_foreign(thread: threading.Thread) -> bool:
    return isinstance(thread, threading._DummyThread)


def callers() -> Iterator[FrameType]:
    """Yield the calling frames, innermost first, without those that patches put in between."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if not module_of(frame).startswith(_PATCH_CODE):
            yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_within(module: str, packages: tuple[str, ...]) -> bool:
    return any(module == package or module.startswith(f"{package}.") for package in packages)


def is_stdlib(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names


class Activity:
    """Tells whether another thread has run since this was made. When in doubt, one has.

    A thread whose CPU clock stood still has drawn no random number and changed no setting.
    """

    def __init__(self) -> None:
        global _settled_at
        self._before = _clocks()
        if self._before and time.monotonic() - _settled_at > 0.05:
            # A thread that has just started this one needs a moment to reach its `join`.
            time.sleep(0.0005)
            _settled_at, self._before = time.monotonic(), _clocks()
        self._starts = _starts

    def others_ran(self) -> bool:
        return _starts != self._starts or self._before is None or _clocks() != self._before


def _clocks() -> dict[int, int] | None:
    """The CPU time of each other thread, or None if one's cannot be read."""
    me, threads = threading.get_ident(), threading.enumerate()
    if innermost_frames().keys() - {me, *(thread.ident for thread in threads)}:
        return None
    others = [t.native_id or 0 for t in threads if t.ident != me and t not in helpers]
    if 0 in others or (others and not _HAS_EXACT_CLOCKS):
        return None
    try:
        return {native_id: _cpu_time(native_id) for native_id in others}
    except OSError:
        return None


def _cpu_time(native_id: int) -> int:
    # Linux's name for the clock. `pthread_getcpuclockid` can crash on a thread that has ended.
    return time.clock_gettime_ns(~native_id << 3 | 6)


def _has_exact_clocks() -> bool:
    """Some sandboxes count CPU time in ticks, between which a thread can run unseen."""
    try:
        me = threading.get_native_id()
        return sys.platform == "linux" and len({_cpu_time(me) for _ in range(4)}) == 4
    except OSError:
        return False


_HAS_EXACT_CLOCKS = _has_exact_clocks()


def after_fork(action: Callable[[], None]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


after_fork(_users_threads.cache_clear)
