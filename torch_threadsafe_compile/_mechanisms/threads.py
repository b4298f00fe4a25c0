"""Which other threads there are, and who called."""

import itertools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType

_PATCH_CODE = (f"{__package__}.", "torch_threadsafe_compile._patches.", "wrapt.")
# Started by torch for its own ends, such as Inductor's pools. They run no code of the user's.
helpers: "weakref.WeakSet[threading.Thread]" = weakref.WeakSet()
# threading's own tables. Its functions for them take a lock, and `enumerate` copies both.
_alive: dict[int | None, threading.Thread] = vars(threading)["_active"]
_starting: dict[threading.Thread, object] = vars(threading)["_limbo"]
_starts = 0  # by the user's code. A thread may come and go between two looks.
on_start: list[Callable[[], None]] = []  # called in the thread that starts one of the user's


def count_start() -> None:
    global _starts
    _starts += 1


class _UserThreads:
    """The two oldest threads of the user's. While both live, no other thread changes the answer."""

    def __init__(self) -> None:
        self.starts, self.size = _starts, len(_starting) + len(_alive)
        starting, alive = list(_starting), _alive.copy()  # in the order in which threads move
        users = filter(_is_users, itertools.chain(alive.values(), starting))
        self.threads = [(thread.ident, thread) for thread in itertools.islice(users, 2)]
        self.only = self.threads[0][0] if len(self.threads) == 1 else None

    def are_several(self) -> bool:
        return len(self.threads) > 1 and all(_alive.get(i) is thread for i, thread in self.threads)


def single_threaded() -> bool:
    """Whether the user's code runs in one thread, or in autograd's threads on its behalf."""
    global _user_threads
    known = _user_threads
    if not known.only or known.starts != _starts or known.size != len(_starting) + len(_alive):
        if known.are_several():
            return False
        known = _user_threads = _UserThreads()
    return known.only == threading.get_ident() or (
        known.only is not None and sys.modules["torch"]._C._current_graph_task_id() >= 0
    )


def _is_users(thread: threading.Thread) -> bool:
    return thread not in helpers and not _is_foreign(thread)


def started_by_python() -> set[int]:
    """Their identifiers. This takes no lock, which a thread that has stopped might hold."""
    return {ident for ident, thread in _alive.copy().items() if ident and not _is_foreign(thread)}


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


class SoleThread:
    """Tells whether the user's code has had one thread ever since this was made."""

    def __init__(self) -> None:
        self._was_alone, self._starts = single_threaded(), _starts

    def is_still_alone(self) -> bool:
        return self._was_alone and self._starts == _starts and single_threaded()


def after_fork(action: Callable[[], None]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


def _recount() -> None:
    global _user_threads
    _user_threads = _UserThreads()


_user_threads = _UserThreads()
after_fork(_recount)
