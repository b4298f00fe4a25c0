"""Traces and compiles take turns; work that does neither never waits here.

Tracers share too much state for each piece to be made per thread, so only one runs at a time.
The thread whose turn it is also runs backward passes itself instead of handing them to autograd's
device threads. One of those may be waiting for the turn, to compile another thread's backward,
and the two would then wait for each other forever.
"""

import sys
from collections.abc import Callable
from typing import Any

from .block import Block, Steps
from .edits import hide_from_dynamo
from .patient_lock import Hold, PatientLock


class _HoldToCompile(Hold):
    pass


class _Turns(PatientLock):
    _looks_at_a_cycle = 4

    def __init__(self) -> None:
        super().__init__("tracing and compiling")
        self.dynamo_lock: Any = None
        self.on_idle: Callable[[], None] = lambda: None

    def _may_share(self, hold: Hold) -> bool:
        return not (isinstance(hold, _HoldToCompile) and self._dynamo_is_busy())

    def _dynamo_is_busy(self) -> bool:
        if (lock := self.dynamo_lock) is None:  # disabled, but another package still holds ours
            return False
        if not lock.acquire(blocking=False):
            return True
        lock.release()
        return False


TURNS = _Turns()


class Turn(Block):
    """Context manager for one turn. An instance may be shared by threads, and may nest."""

    def __init__(self, *, to_compile: bool = False) -> None:
        super().__init__(self._take)
        self._new_hold = _HoldToCompile if to_compile else Hold
        self._torch_c = sys.modules["torch"]._C
        hide_from_dynamo(Turn._take, Turn._give_back, with_callees=True)

    def _take(self) -> Steps:
        hold, multithreading = self._new_hold(), self._torch_c._is_multithreading_enabled()
        try:
            # The holder may be waiting for Dynamo's lock, so its owner must not wait in return.
            TURNS.acquire(hold, wait=TURNS.dynamo_lock is None or not TURNS.dynamo_lock._is_owned())
            self._torch_c._set_multithreading_enabled(False)
            yield
        finally:
            try:
                self._give_back(hold, multithreading)
            except BaseException:  # Ctrl-C
                self._give_back(hold, multithreading)
                raise

    def _give_back(self, hold: Hold, multithreading: bool) -> None:
        self._torch_c._set_multithreading_enabled(multithreading)
        if TURNS.release(hold):
            TURNS.on_idle()
