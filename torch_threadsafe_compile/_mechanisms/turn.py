"""Traces and compiles take turns; work that does neither never waits here.

Tracers share too much state for each piece to be made per thread, so only one runs at a time.
The thread whose turn it is also runs backward passes itself instead of handing them to autograd's
device threads. One of those may be waiting for the turn, to compile another thread's backward,
and the two would then wait for each other forever.
"""

import sys
import threading
from collections.abc import Callable
from typing import Any

from .edits import hide_from_dynamo
from .patient_lock import PatientLock


class _Turns(PatientLock):
    def __init__(self) -> None:
        super().__init__("tracing and compiling")
        self.dynamo_lock: Any = None
        self.on_idle: Callable[[], None] = lambda: None

    def take(self, *, to_compile: bool) -> None:
        self.acquire(
            # The holder may be waiting for Dynamo's lock, so its owner must not wait in return.
            wait=self.dynamo_lock is None or not self.dynamo_lock._is_owned(),
            may_share=lambda: not (to_compile and self._dynamo_is_busy()),
        )

    def give_back(self) -> None:
        if self.release():
            self.on_idle()

    def _dynamo_is_busy(self) -> bool:
        if (lock := self.dynamo_lock) is None:  # disabled, but another package still holds ours
            return False
        if not lock.acquire(blocking=False):
            return True
        lock.release()
        return False


TURNS = _Turns()


class Turn:
    """Context manager for one turn. An instance may be shared by threads, and may nest."""

    def __init__(self, *, to_compile: bool = False) -> None:
        self._to_compile = to_compile
        self._torch_c = sys.modules["torch"]._C
        self._per_thread = threading.local()
        hide_from_dynamo(Turn.__enter__, Turn.__exit__, with_callees=True)

    def __enter__(self) -> None:
        TURNS.take(to_compile=self._to_compile)
        earlier = vars(self._per_thread).setdefault("multithreading", [])
        earlier.append(self._torch_c._is_multithreading_enabled())
        self._torch_c._set_multithreading_enabled(False)

    def __exit__(self, *_exception: object) -> None:
        self._torch_c._set_multithreading_enabled(self._per_thread.multithreading.pop())
        TURNS.give_back()

    def around(self, function: Callable[..., Any], _self: object, args: Any, kwargs: Any) -> Any:
        """A wrapt wrapper that makes each call one turn."""
        with self:
            return function(*args, **kwargs)
