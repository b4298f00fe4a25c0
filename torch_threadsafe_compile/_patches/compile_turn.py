"""Dynamo's compile lock, which Inductor's lazy backward compile takes too (every release).

Two threads that compile and run backward on one GPU deadlock: the first holds the lock and waits
for the device's autograd thread, which waits for the lock to compile the second one's backward.
Holding the lock now also means having the turn, which cures that and keeps traces out.
"""

from types import ModuleType
from typing import Any

from .._edits import SetAttribute, hide_from_dynamo
from .._patch import Edit, Patch, Unsupported, require
from .._turn import TURNS, Turn


class _LockWithTurn:
    def __init__(self, lock: Any) -> None:
        self._lock, self._turn = lock, Turn(to_compile=True)

    def __enter__(self) -> bool:
        self._turn.__enter__()
        try:
            return bool(self._lock.acquire())
        except BaseException:
            self._turn.__exit__()
            raise

    def __exit__(self, *_exception: object) -> None:
        self._lock.release()
        self._turn.__exit__()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lock, name)


def _plan(convert_frame: ModuleType) -> list[Edit]:
    lock = require(convert_frame, "compile_lock")
    if not hasattr(lock, "_is_owned"):
        raise Unsupported("compile_lock is not a re-entrant lock")
    hide_from_dynamo(_LockWithTurn.__enter__, with_callees=True)
    hide_from_dynamo(_LockWithTurn.__exit__, with_callees=True)
    return [
        SetAttribute(TURNS, "dynamo_lock", lock),
        SetAttribute(convert_frame, "compile_lock", _LockWithTurn(lock)),
    ]


PATCH = Patch("compile_turn", "torch._dynamo.convert_frame", _plan)
