"""The stance that `set_stance` sets, even for the length of a `with` block (every release).

Other threads run eagerly, or skip their guards and compute wrong values. A stance that is entered,
or used as a decorator, now holds for its thread alone. A plain call still holds for all.
So does a stance that is stored in a variable, until it is entered.
"""

import dataclasses
import dis
import sys
import threading
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._mechanisms.edits import Actions, WrapFunction, hide_from_dynamo
from .._mechanisms.inherited import Inherited
from .._mechanisms.threads import single_threaded
from .._mechanisms.wrappers import callers_of
from .._patch import Edit, Patch, header, require

_EVAL_FRAME_H = "torch/csrc/dynamo/eval_frame.h"


class _Stances:
    """Stands in for torch's stance while any block is open. `_lock` guards all but lookups."""

    def __init__(self, eval_frame: Any) -> None:
        self._eval_frame, self._lock = eval_frame, threading.RLock()
        self._entered = Inherited[list[Any]](list)
        self._open_blocks, self._shared = 0, None
        self._flag_is_shared = "get_skip_guard_eval_unsafe" not in header(_EVAL_FRAME_H)

    def __getattr__(self, name: str) -> Any:
        entered = self._entered.peek()
        if not entered:
            return getattr(self._shared, name)
        # To 2.14, C has one flag for all threads. Checking the guards is slower, but never wrong.
        if name == "skip_guard_eval_unsafe" and self._flag_is_shared:
            return entered[-1].skip_guard_eval_unsafe and single_threaded()
        return getattr(entered[-1], name)

    def check_only(self, set_stance: Callable[..., Any], _self: None, _args: Any, _kw: Any) -> Any:
        """Torch's own setter still refuses inside a compiled region, but changes nothing."""
        with self._lock:
            set_stance(self._eval_frame._stance)
            return self._in_force()

    def create(self, init: Callable[..., None], block: Any, args: Any, kwargs: Any) -> None:
        with self._lock:
            init(*args, **kwargs)
            if single_threaded() or _result_is_dropped_or_stored(block):
                self._assign(block.stance)
            else:  # it was a plain call after all, if the object goes without having been used
                block._if_unused = weakref.finalize(block, self._assign, block.stance)

    def decorate(self, call: Callable[..., Any], block: Any, args: Any, kwargs: Any) -> Any:
        self._retract(block)
        return call(*args, **kwargs)

    def enter(self, enter: Callable[[], None], block: Any, _args: Any, _kwargs: Any) -> None:
        enter()
        with self._lock:
            self._retract(block)
            self._entered.get().append(dataclasses.replace(block.stance))
            self._open_blocks += 1
            if self._eval_frame._stance is not self:
                self._shared, self._eval_frame._stance = self._eval_frame._stance, self

    def exit(self, exit_: Callable[..., None], block: Any, args: Any, kwargs: Any) -> None:
        exit_(*args, **kwargs)
        with self._lock:
            if not self._entered.peek():  # entered before `enable()`
                self._assign(block.prev)
                return
            self._entered.get().pop()
            self._open_blocks -= 1
            if not self._open_blocks:
                self.step_aside()

    def step_aside(self) -> None:
        with self._lock:
            self._eval_frame._stance = self._in_force()

    def _retract(self, block: Any) -> None:
        """Other threads may have created stances since, each noting the last as its `prev`."""
        if hasattr(block, "_if_unused"):
            block._if_unused.detach()
            return
        with self._lock:
            block.stance._retracted_for = block.prev
            stance = self._in_force()
            while hasattr(stance, "_retracted_for"):
                stance = stance._retracted_for
            self._assign(stance)

    def _in_force(self) -> Any:
        stance = self._eval_frame._stance
        return (self._entered.peek() or [self._shared])[-1] if stance is self else stance

    def _assign(self, stance: Any) -> None:
        with self._lock:
            if entered := self._entered.peek():
                entered[-1] = stance
            elif self._eval_frame._stance is self:
                self._shared = stance
            else:
                self._eval_frame._stance = stance


def _result_is_dropped_or_stored(block: object) -> bool:
    """torch sets a stance as it creates the object, when only the caller's code shows its use."""
    for frame in callers_of(type(block), "__init__"):
        opcodes = frame.f_code.co_code[frame.f_lasti + 2 :: 2]
        ahead = next((dis.opname[code] for code in opcodes if dis.opname[code] != "CACHE"), "")
        if ahead != "RETURN_VALUE":
            return ahead.startswith(("POP_TOP", "STORE_", "PRINT_EXPR", "CALL_INTRINSIC_1"))
    return True


def _plan(decorators: ModuleType) -> list[Edit]:
    eval_frame = sys.modules["torch._dynamo.eval_frame"]
    require(eval_frame, "_stance")
    stances, block = _Stances(eval_frame), require(decorators, "set_stance")
    hide_from_dynamo(_Stances.__getattr__, _result_is_dropped_or_stored, with_callees=True)
    return [
        Actions(lambda: None, stances.step_aside),
        WrapFunction(block, "__exit__", stances.exit),
        WrapFunction(block, "__enter__", stances.enter),
        WrapFunction(block, "__call__", stances.decorate),
        WrapFunction(block, "__init__", stances.create),
        WrapFunction(decorators, "_set_stance", stances.check_only),
    ]


_RELIED_ON = (
    "torch._dynamo.eval_frame:DynamoStance",
    "torch._dynamo.eval_frame:_callback_from_stance",
)
PATCH = Patch("stance", "torch._dynamo.decorators", _plan, emulates=True, depends_on=_RELIED_ON)
