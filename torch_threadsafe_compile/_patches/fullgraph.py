"""The C globals that a `fullgraph=True` call sets while it runs (torch 2.11 to 2.14).

Meanwhile other threads' code after a graph break runs uncompiled, and overlapping calls can leave
it so. Once a call has met other threads, the globals stay off and we do their two jobs: nothing
that the compiled frame calls is compiled, and (from 2.12) torch learns if a frame ran compiled.
Every warm call runs the stand-ins, so they read `_here` once and call nothing that they can avoid.
"""

import contextlib
import operator
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._mechanisms.dynamo_callback import WrapCallback
from .._mechanisms.edits import Actions, Layer, SetAttribute, WrapFunction, hide_from_dynamo
from .._mechanisms.threads import callers, single_threaded
from .._patch import Edit, NotNeeded, Patch, header, require

_OFF = -1
_IN_C = -2  # torch's own way serves a single thread


class _Call:
    """The outermost `fullgraph=True` call of a thread."""

    __slots__ = ("compiled_frames",)

    def __init__(self) -> None:
        self.compiled_frames = _OFF  # 1 stands for any number


class _Here(threading.local):
    def __init__(self) -> None:
        self.call = _Call()


_here = _Here()


def _note_hit(hit: bool) -> bool:
    if hit and not (call := _here.call).compiled_frames:
        call.compiled_frames = 1
    return hit


class _CacheHits:
    """Counts through the hook that C calls after each lookup, and keeps serving torch's own."""

    def __init__(self, set_hook: Callable[[Any], Any]) -> None:
        self._set_hook, self._lock = set_hook, threading.Lock()
        self.installed, self._other = False, None
        self.c_is_off = False  # it was turned off after `install`, so no call has turned it on

    def install(self) -> None:
        with self._lock:
            if not self.installed:
                self._other, self.installed = self._set_hook(self.on_lookup), True
                self._choose_hook()

    def remove(self) -> None:
        with self._lock:
            if self.installed:
                self._set_hook(self._other)
                self.installed = self.c_is_off = False

    def set_other(
        self, set_hook: Callable[[Any], Any], _self: None, args: Any, _kwargs: Any
    ) -> Any:
        with self._lock:
            if not self.installed:
                return set_hook(*args)
            before, (self._other,) = self._other, args
            self._choose_hook()
            return before

    def _choose_hook(self) -> None:
        self._set_hook(_note_hit if self._other is None else self.on_lookup)

    def on_lookup(self, hit: bool) -> bool:
        return _note_hit(hit if self._other is None else self._other(hit))


def _plan_counter(eval_frame: ModuleType) -> list[Edit]:
    in_c = sys.modules["torch"]._C._dynamo.eval_frame
    require(eval_frame, "set_fullgraph_compiled_frame_count")
    hits = _CacheHits(lambda hook: hook_setter.wrapped(hook))
    hook_setter: Layer = WrapFunction(in_c, "set_guard_complete_hook", hits.set_other)

    def set_count(count: int) -> Any:
        call = _here.call
        before = call.compiled_frames
        if count == _OFF:
            call.compiled_frames = _OFF
            if before != _IN_C and (before != _OFF or hits.c_is_off):
                return before
            hits.c_is_off = hits.installed
        elif before == _OFF:
            if not hits.installed:
                if single_threaded() or not layer.is_active():
                    call.compiled_frames = _IN_C
                    return layer.wrapped(count)
                hits.install()
            call.compiled_frames = count
            return _OFF
        elif before != _IN_C:
            return before  # a nested call leaves the count alone
        return layer.wrapped(count)

    layer = Layer(eval_frame, "set_fullgraph_compiled_frame_count", set_count)
    hide_from_dynamo(set_count, with_callees=True)
    return [
        Actions(lambda: None, hits.remove),
        hook_setter,
        layer,
    ]


def _plan_override(eval_frame: ModuleType) -> list[Edit]:
    """torch 2.11 has one global, and counts nothing."""
    require(eval_frame, "set_eval_frame_override")
    modes = require(eval_frame, "_EvalFrameOverride")

    none, skip, met_others = modes.NONE, modes.SKIP, False

    def set_override(mode: Any) -> Any:
        nonlocal met_others
        call = _here.call
        before = call.compiled_frames
        if mode is none or (mode is not skip and mode == none):  # to compare them is slow
            call.compiled_frames = _OFF
        elif before == _OFF:
            if met_others or (met_others := not single_threaded() and layer.is_active()):
                call.compiled_frames = 1
                return none
            call.compiled_frames = _IN_C
        return skip if before > 0 else layer.wrapped(mode)

    def forget_others() -> None:
        nonlocal met_others
        met_others = False

    layer = Layer(eval_frame, "set_eval_frame_override", set_override)
    hide_from_dynamo(set_override, with_callees=True)
    return [Actions(lambda: None, forget_others), layer]


def _plan_quicker_setting(config: Any) -> list[Edit]:
    """Win back what the stand-ins cost. Each call reads this setting, after a lookup that fails."""
    name = "error_on_dynamo_callback_in_fullgraph_compiled_code"
    return [SetAttribute(type(config), name, property(operator.methodcaller("__getattr__", name)))]


def _plan(dynamo: ModuleType) -> list[Edit]:
    if "get_fullgraph_compiled_frame_count" in header("torch/csrc/dynamo/eval_frame.h"):
        raise NotNeeded("this torch keeps the state per thread")
    eval_frame, convert_frame = require(dynamo, "eval_frame"), require(dynamo, "convert_frame")
    if {"set_eval_frame_override", "set_fullgraph_compiled_frame_count"}.isdisjoint(
        vars(eval_frame)
    ):
        raise NotNeeded("on this torch, such a call sets no globals")
    compiled_codes = require(convert_frame, "output_codes")
    failing = require(convert_frame, "get_fail_callback")

    def is_below_compiled_frame() -> bool:
        if _here.call.compiled_frames > 0:
            for frame in callers():
                if frame.f_code in compiled_codes:
                    return True
                if (
                    frame.f_globals is vars(eval_frame)
                    and frame.f_code.co_name == "compile_wrapper"
                ):
                    break
        return False

    def decline_frames_below(frame: Any) -> contextlib.AbstractContextManager[object]:
        must_fail = dynamo.config.error_on_dynamo_callback_in_fullgraph_compiled_code
        if must_fail or not is_below_compiled_frame():
            return contextlib.nullcontext()
        # Torch's own frames are never compiled, so they need not come here on every call.
        for_good = dynamo.trace_rules.check(frame.f_code)
        return contextlib.nullcontext(convert_frame.ConvertFrameReturn(apply_to_code=for_good))

    def count_compile(compile_: Callable[..., Any], _self: None, args: Any, kwargs: Any) -> Any:
        if is_below_compiled_frame():
            return failing(lambda: compile_(*args, **kwargs))()
        result = compile_(*args, **kwargs)
        if not _here.call.compiled_frames and result.guarded_code is not None:
            _here.call.compiled_frames = 1
        return result

    hide_from_dynamo(_Here.__init__, _note_hit, with_callees=True)
    counts = "set_fullgraph_compiled_frame_count" in vars(eval_frame)
    return [
        WrapCallback(convert_frame, decline_frames_below),
        WrapFunction(convert_frame, "_compile", count_compile),
        *(_plan_counter if counts else _plan_override)(eval_frame),
        *_plan_quicker_setting(dynamo.config),
    ]


_RELIED_ON = ("torch._dynamo.eval_frame:_TorchDynamoContext.__call__",)
PATCH = Patch("fullgraph", "torch._dynamo", _plan, emulates=True, depends_on=_RELIED_ON)
