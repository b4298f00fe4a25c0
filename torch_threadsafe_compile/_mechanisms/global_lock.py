"""One global lock serializes tracing and compilation. Work that does neither never waits here.

Tracers share too much state for each piece to be made per thread. The lock's holder also runs
backward passes itself instead of handing them to autograd's device threads. One of those may be
waiting for the lock, to compile another thread's backward, and the two would then deadlock.
"""

import sys
from collections.abc import Callable
from typing import Any

from .block import Block, Steps
from .edits import hide_from_dynamo
from .fair_lock import FairLock, Hold


class _HoldToCompile(Hold):
    pass


class _GlobalLock(FairLock):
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


GLOBAL_LOCK = _GlobalLock()


class GlobalLockGuard(Block):
    """Context manager that holds the lock. An instance may be shared by threads, and may nest."""

    def __init__(self, *, to_compile: bool = False) -> None:
        super().__init__(self._take)
        self._new_hold = _HoldToCompile if to_compile else Hold
        self._torch_c = sys.modules["torch"]._C
        hide_from_dynamo(GlobalLockGuard._take, GlobalLockGuard._give_back, with_callees=True)

    def _take(self) -> Steps:
        hold, multithreading = self._new_hold(), self._torch_c._is_multithreading_enabled()
        try:
            # The holder may be waiting for Dynamo's lock, so its owner must not wait in return.
            GLOBAL_LOCK.acquire(
                hold,
                wait=GLOBAL_LOCK.dynamo_lock is None or not GLOBAL_LOCK.dynamo_lock._is_owned(),
            )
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
        if GLOBAL_LOCK.release(hold):
            GLOBAL_LOCK.on_idle()
