"""Blocks that set something which C++ keeps for all threads, and so are serialized.

Threads whose open blocks are equal run together. A block that may not wait opens inside those
that are in force.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from .block_wrapper import MakeBlock
from .edits import hide_from_dynamo
from .fair_lock import FairLock, Hold
from .global_lock import GLOBAL_LOCK
from .threads import after_fork, is_autograd_thread

mutex = threading.RLock()
after_fork(lambda: mutex._at_fork_reinit())  # type: ignore[attr-defined]


@dataclass
class Setting:
    """One open block. Any thread may need to `make` torch's context manager for it again."""

    key: object
    make: Callable[[], contextlib.AbstractContextManager[Any]] = field(compare=False)
    hold: Hold = field(compare=False, init=False)


class Serialized:
    """The blocks of one piece of state. `mutex` guards `_in_force`."""

    def __init__(self, purpose: str) -> None:
        self._lock, self._here = FairLock(purpose), threading.local()
        self._in_force: list[tuple[Setting, contextlib.AbstractContextManager[Any]]] = []
        hide_from_dynamo(Serialized.open, Serialized.close, with_callees=True)

    def open(self, setting: Setting) -> None:
        if not hasattr(self._here, "hold") or not self._here.hold.key:
            self._here.hold = Hold([])
        setting.hold = self._here.hold
        try:
            self._change(setting.hold, [*setting.hold.key, setting])
        except BaseException:
            self.close(setting)
            raise

    def close(self, setting: Setting) -> None:
        """A generator may end its block in another thread, or out of order."""
        self._change(setting.hold, [it for it in setting.hold.key if it is not setting])

    def is_others(self) -> bool:
        """Whether the blocks in force are all those of other threads."""
        return bool(self._in_force) and not self._lock.is_mine()

    def around(self, make: MakeBlock) -> Iterator[None]:
        """A wrapper for `WrapBlock`."""
        self.open(setting := Setting((make.func, make.args, make.keywords), make))
        try:
            yield
        finally:
            self.close(setting)

    def _change(self, hold: Hold, settings: list[Setting]) -> None:
        if settings:
            wait = hold.thread == threading.get_ident() and may_wait()
            self._lock.change_key(hold, settings, wait=wait)
        else:
            self._lock.release(hold)
            hold.key = []
        with mutex:
            self._bring_into_force(own=settings)

    def _bring_into_force(self, own: list[Setting]) -> None:
        """End and start torch's blocks, always in reverse order, until the holders' are open."""
        stacks = self._lock.keys()
        wanted = [it for n, stack in enumerate(stacks) if stack not in stacks[:n] for it in stack]
        while [setting for setting, _ in self._in_force] != wanted[: len(self._in_force)]:
            self._in_force.pop()[1].__exit__(None, None, None)
        for setting in wanted[len(self._in_force) :]:
            try:
                (block := setting.make()).__enter__()
            except Exception:
                if setting in own:
                    raise
                return  # its own thread is about to try, and gets the error
            self._in_force.append((setting, block))


def may_wait() -> bool:
    """The holder may need the global lock, or this GPU's autograd thread, to end its block."""
    return not (is_autograd_thread() or GLOBAL_LOCK.is_mine())
