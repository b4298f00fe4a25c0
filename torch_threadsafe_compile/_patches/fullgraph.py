"""The C globals that a `fullgraph=True` call sets while it runs (torch 2.11 to 2.14).

Meanwhile other threads' code after a graph break runs uncompiled, and overlapping calls can leave
it so. With other threads about, the globals now stay off and we do their two jobs: nothing that the
compiled frame calls is compiled, and (from 2.12) the frames that ran compiled are counted.
"""

import contextlib
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._mechanisms.dynamo_callback import WrapCallback
from .._mechanisms.edits import Actions, Layer, WrapFunction, hide_from_dynamo
from .._mechanisms.threads import callers, single_threaded
from .._patch import Edit, NotNeeded, Patch, header, require

_OFF = -1


class _Call(threading.local):
    """The outermost `fullgraph=True` call of this thread."""

    uses_c = False  # torch's own way serves a single thread
    compiled_frames = _OFF


_call = _Call()


class _CacheHits:
    """Counts through the hook that C calls after each lookup, and keeps serving torch's own."""

    def __init__(self, set_hook: Callable[[Any], Any]) -> None:
        self._set_hook, self._lock = set_hook, threading.Lock()
        self.installed, self._other = False, None

    def install(self) -> None:
        with self._lock:
            if not self.installed:
                self._other, self.installed = self._set_hook(self.on_lookup), True

    def remove(self) -> None:
        with self._lock:
            if self.installed:
                self._set_hook(self._other)
                self.installed = False

    def set_other(
        self, set_hook: Callable[[Any], Any], _self: None, args: Any, _kwargs: Any
    ) -> Any:
        with self._lock:
            if not self.installed:
                return set_hook(*args)
            before, (self._other,) = self._other, args
            return before

    def on_lookup(self, hit: bool) -> bool:
        if self._other is not None:
            hit = self._other(hit)
        if hit and _call.compiled_frames != _OFF:
            _call.compiled_frames += 1
        return hit


def _plan_counter(eval_frame: ModuleType) -> list[Edit]:
    in_c = sys.modules["torch"]._C._dynamo.eval_frame
    require(eval_frame, "set_fullgraph_compiled_frame_count")
    hits = _CacheHits(lambda hook: hook_setter.beneath(hook))
    hook_setter: Layer = WrapFunction(in_c, "set_guard_complete_hook", hits.set_other)

    def set_count(count: int) -> Any:
        if (before := _call.compiled_frames) != _OFF:
            if count == _OFF:  # a nested call leaves the count alone
                _call.compiled_frames = _OFF
            return before
        if count == _OFF or _call.uses_c or single_threaded() or not layer.is_active():
            _call.uses_c = count != _OFF
            return layer.beneath(count)
        if not hits.installed:
            hits.install()
        _call.compiled_frames = count
        return _OFF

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

    def set_override(mode: Any) -> Any:
        ends = mode == modes.NONE
        if _call.compiled_frames != _OFF:
            _call.compiled_frames = _OFF if ends else 1
            return modes.SKIP
        if ends or _call.uses_c or single_threaded() or not layer.is_active():
            _call.uses_c = not ends
            return layer.beneath(mode)
        _call.compiled_frames = 1
        return modes.NONE

    layer = Layer(eval_frame, "set_eval_frame_override", set_override)
    hide_from_dynamo(set_override, with_callees=True)
    return [layer]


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
        if _call.compiled_frames > 0:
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
        if _call.compiled_frames != _OFF and result.guarded_code is not None:
            _call.compiled_frames += 1
        return result

    counts = "set_fullgraph_compiled_frame_count" in vars(eval_frame)
    return [
        WrapCallback(convert_frame, decline_frames_below),
        WrapFunction(convert_frame, "_compile", count_compile),
        *(_plan_counter if counts else _plan_override)(eval_frame),
    ]


PATCH = Patch("fullgraph", "torch._dynamo", _plan, emulates=True)
