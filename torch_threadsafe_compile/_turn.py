"""Traces and compiles take turns; work that does neither never waits here.

Tracers share too much state for each piece to be made per thread, so only one runs at a time.
The thread whose turn it is also runs backward passes itself instead of handing them to autograd's
device threads. One of those may be waiting for the turn, to compile another thread's backward,
and the two would then wait for each other forever.
"""

import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from ._edits import hide_from_dynamo

_log = logging.getLogger(__package__)

# A holder that stays on one instruction this long is taken to be waiting for another thread.
STALL_SECONDS = 10.0


class _Turns:
    """A re-entrant lock that a waiter may share with a stalled holder.

    Stock torch lets traced code wait for a worker that traces too. A strict lock would hang there.
    `_changed` guards every attribute but the two hooks.
    """

    def __init__(self) -> None:
        self.dynamo_lock: Any = None
        self.on_idle: Callable[[], None] = lambda: None
        self._changed = threading.Condition()
        self._depths: dict[int, int] = {}
        self._waiters = 0
        self._stalled_at: object = None

    def take(self, *, to_compile: bool) -> None:
        me = threading.get_ident()
        with self._changed:
            # The holder may be waiting for Dynamo's lock, so its owner must not wait in return.
            owns_dynamo_lock = self.dynamo_lock is not None and self.dynamo_lock._is_owned()
            if me not in self._depths and not owns_dynamo_lock:
                self._waiters += 1
                try:
                    self._wait(to_compile)
                finally:
                    self._waiters -= 1
            self._depths[me] = self._depths.get(me, 0) + 1

    def give_back(self) -> None:
        me = threading.get_ident()
        with self._changed:
            self._depths[me] -= 1
            if not self._depths[me]:
                del self._depths[me]
            if self._depths:
                return
            self._stalled_at = None
            self._changed.notify_all()
        self.on_idle()

    def run_if_idle(self, action: Callable[[], None]) -> None:
        with self._changed:
            if not self._depths and not self._waiters:
                action()

    def forget_other_threads(self) -> None:
        self._changed, self._waiters = threading.Condition(), 0
        me = threading.get_ident()
        self._depths = {me: self._depths[me]} if me in self._depths else {}

    def _wait(self, to_compile: bool) -> None:
        while self._depths:
            positions = self._holder_positions()
            if positions == self._stalled_at:
                return
            if self._changed.wait_for(lambda: not self._depths, STALL_SECONDS):
                return
            frames = self._holder_frames()
            if (
                self._holder_positions() == positions != self._stalled_at
                and not any(map(_waits_for_inductor, frames))
                and not (to_compile and self._dynamo_is_busy())
            ):
                self._stalled_at = positions
                _log.warning(
                    "A trace in another thread has not moved for %.0f s, so this thread goes ahead "
                    "beside it, and the two share the tracers' state. To avoid that, do not wait "
                    "for other threads in traced code. The stalled thread is at:\n%s",
                    STALL_SECONDS,
                    "".join(line for frame in frames for line in traceback.format_stack(frame, 12)),
                )

    def _holder_frames(self) -> list[FrameType]:
        frames = sys._current_frames()
        return [frames[holder] for holder in self._depths if holder in frames]

    def _holder_positions(self) -> list[tuple[FrameType, int]]:
        return [(frame, frame.f_lasti) for frame in self._holder_frames()]

    def _dynamo_is_busy(self) -> bool:
        if not self.dynamo_lock.acquire(blocking=False):
            return True
        self.dynamo_lock.release()
        return False


def _waits_for_inductor(frame: FrameType) -> bool:
    """Whether this thread is building kernels, which is slow but needs no other thread's turn."""
    if "importlib" in frame.f_code.co_filename:
        return False
    modules = (caller.f_globals.get("__name__", "") for caller, _ in traceback.walk_stack(frame))
    return any(module.startswith("torch._inductor") for module in modules)


TURNS = _Turns()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=TURNS.forget_other_threads)


class Turn:
    """Context manager for one turn. An instance may be shared by threads, and may nest."""

    def __init__(self, *, to_compile: bool = False) -> None:
        self._to_compile = to_compile
        self._torch_c = sys.modules["torch"]._C
        self._per_thread = threading.local()
        hide_from_dynamo(Turn.__enter__, with_callees=True)
        hide_from_dynamo(Turn.__exit__, with_callees=True)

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
