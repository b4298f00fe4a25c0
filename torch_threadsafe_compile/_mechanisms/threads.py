"""Which other threads there are, and who called."""

import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType

_PATCH_CODE = (f"{__package__}.", "torch_threadsafe_compile._patches.", "wrapt.")
# Started by torch for its own ends, such as Inductor's pools. They run no code of the user's.
helpers: "weakref.WeakSet[threading.Thread]" = weakref.WeakSet()
_starts = 0  # by the user's code. A thread may come and go between two looks.
on_start: list[Callable[[], None]] = []  # called in the thread that starts one of the user's


def count_start() -> None:
    global _starts
    _starts += 1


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


def is_autograd_thread() -> bool:
    """Whether this is one of autograd's device threads, in a backward pass."""
    is_foreign = _is_foreign(threading.current_thread())
    return is_foreign and sys.modules["torch"]._C._current_graph_task_id() >= 0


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


class Solitude:
    """Tells whether the user's code has had one thread ever since this was made."""

    def __init__(self) -> None:
        self._was_alone, self._starts = single_threaded(), _starts

    def has_lasted(self) -> bool:
        return self._was_alone and self._starts == _starts and single_threaded()


def after_fork(action: Callable[[], None]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


after_fork(_users_threads.cache_clear)
