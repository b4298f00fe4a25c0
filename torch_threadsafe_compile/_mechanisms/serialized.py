"""Blocks that set something which C++ keeps for all threads, and so must take turns.

Threads whose open blocks are equal run together. The turn's holder never waits here: it would keep
every other thread from compiling, the one that it waits for included.
"""

import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .edits import hide_from_dynamo
from .patient_lock import Hold, PatientLock
from .threads import after_fork
from .turn import TURNS

_mutex = threading.RLock()
after_fork(lambda: _mutex._at_fork_reinit())  # type: ignore[attr-defined]


@dataclass
class Setting:
    """One open block. Any thread may need to `make` torch's context manager for it again."""

    key: object
    make: Callable[[], contextlib.AbstractContextManager[Any]] = field(compare=False)
    hold: Hold = field(compare=False, init=False)


class Serialized:
    """The blocks of one piece of state. `_mutex` guards `_in_force`."""

    def __init__(self, purpose: str) -> None:
        self._lock, self._here = PatientLock(purpose), threading.local()
        self._in_force: list[tuple[Setting, contextlib.AbstractContextManager[Any]]] = []
        hide_from_dynamo(Serialized.open, Serialized.close, with_callees=True)

    def open(self, setting: Setting) -> None:
        if not hasattr(self._here, "hold"):
            self._here.hold = Hold([])
        setting.hold = self._here.hold
        try:
            self._change(setting.hold, [*_settings(setting.hold), setting])
        except BaseException:
            self.close(setting)
            raise

    def close(self, setting: Setting) -> None:
        """A generator may end its block in another thread, or out of order."""
        self._change(setting.hold, [it for it in _settings(setting.hold) if it is not setting])

    def _change(self, hold: Hold, settings: list[Setting]) -> None:
        if settings:
            wait = hold.thread == threading.get_ident() and not TURNS.is_mine()
            self._lock.change_key(hold, settings, wait=wait)
        with _mutex:
            if not settings:
                hold.key = []
                self._lock.release(hold)
            self._bring_into_force()

    def _bring_into_force(self) -> None:
        """End and start torch's blocks, always in reverse order, until the holders' are open."""
        stacks = [_settings(hold) for hold in self._lock.holds()]
        wanted = [it for n, stack in enumerate(stacks) if stack not in stacks[:n] for it in stack]
        while [setting for setting, _ in self._in_force] != wanted[: len(self._in_force)]:
            self._in_force.pop()[1].__exit__(None, None, None)
        for setting in wanted[len(self._in_force) :]:
            block = setting.make()
            block.__enter__()
            self._in_force.append((setting, block))

    def around_factory(self, factory: Any, _self: object, args: Any, kwargs: Any) -> Any:
        """A wrapt wrapper for a function that returns a context manager."""
        factory(*args, **kwargs)  # which rejects wrong arguments at once
        return self._block((id(factory), args, kwargs), lambda: factory(*args, **kwargs))

    @contextlib.contextmanager
    def _block(self, key: object, make: Any) -> Any:
        self.open(setting := Setting(key, make))
        try:
            yield
        finally:
            self.close(setting)


def _settings(hold: Hold) -> list[Setting]:
    assert isinstance(hold.key, list)
    return hold.key
