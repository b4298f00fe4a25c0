"""Dynamo's compile lock, which Inductor's lazy backward compile takes too (every release).

Two threads that compile and run backward on one GPU deadlock: the first holds the lock and waits
for the device's autograd thread, which waits for the lock to compile the second one's backward.
Holding the lock now takes the global lock too, which cures that and keeps traces out.

A child that is forked while another thread holds the lock gets a free one.
"""

import sys
from types import ModuleType
from typing import Any

from .._mechanisms import fair_lock
from .._mechanisms.block import Block, Steps
from .._mechanisms.edits import Layer, SetAttribute, hide_from_dynamo
from .._mechanisms.global_lock import GLOBAL_LOCK, GlobalLockGuard
from .._mechanisms.stacks import innermost_frames
from .._mechanisms.threads import after_fork
from .._patch import Edit, Patch, Unsupported, require


class _BothLocks(Block):
    def __init__(self, lock: Any) -> None:
        super().__init__(self._take)
        self.__wrapped__, self._global_lock = lock, GlobalLockGuard(to_compile=True)

    def _take(self) -> Steps:
        lock = self.__wrapped__
        with self._global_lock:
            acquired: list[bool] = []
            try:
                # Within one call of C, so that Ctrl-C cannot come before the result is noted.
                acquired.extend(map(lock.acquire, [True], [fair_lock.LONG_WAIT_SECONDS]))
                if not acquired[0]:
                    fair_lock.report_long_wait("Dynamo", innermost_frames())
                    acquired.extend(map(lock.acquire, [True]))
                yield True
            finally:
                if True in acquired:
                    lock.release()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)


def _free_in_child() -> None:
    if GLOBAL_LOCK.dynamo_lock is not None and not GLOBAL_LOCK.dynamo_lock._is_owned():
        GLOBAL_LOCK.dynamo_lock._at_fork_reinit()
        # The parent's compile never ends here, and would forbid `torch._dynamo.reset()` for good.
        handler = sys.modules["torch._dynamo.callback"].callback_handler
        vars(handler)["_CompilationCallbackHandler__pending_callbacks_counter"] = 0


after_fork(_free_in_child)


def _plan(convert_frame: ModuleType) -> list[Edit]:
    lock = require(convert_frame, "compile_lock")
    if not hasattr(lock, "_is_owned"):
        raise Unsupported("compile_lock is not a re-entrant lock")
    hide_from_dynamo(_BothLocks._take, with_callees=True)
    return [
        SetAttribute(GLOBAL_LOCK, "dynamo_lock", lock),
        Layer(convert_frame, "compile_lock", _BothLocks(lock)),
    ]


PATCH = Patch("compile_turn", "torch._dynamo.convert_frame", _plan)
