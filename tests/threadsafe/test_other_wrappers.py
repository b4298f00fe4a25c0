"""Another package wraps everything that our patches edit, before `enable()` or after it."""

import contextlib
import functools
import importlib
import inspect
import io
import math
import os
import random
import sys
import threading
import traceback
from unittest import mock

import pytest
import torch
import wrapt
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import torch_threadsafe_compile as library
from torch_threadsafe_compile._mechanisms import threads
from torch_threadsafe_compile._mechanisms.code_swap import SwapCode
from torch_threadsafe_compile._mechanisms.edits import SetAttribute, hide_from_dynamo
from torch_threadsafe_compile._patches import PATCHES
from torch_threadsafe_compile._proof.interleaving import PATIENCE, Gate, spawn, spawn_until
from torch_threadsafe_compile._proof.processes import in_fresh_process
from torch_threadsafe_compile._proof.races import all_races
from torch_threadsafe_compile._proof.races.support import (
    X,
    keep_cuda_stand_in_alive,
    traced_modules,
)

from .support import fresh


def bare_closure(function, note):
    def wrapper(*args, **kwargs):
        note()
        result = function(*args, **kwargs)
        return result  # noqa: RET504  (a tail call would hide this frame from `stance`)

    hide_from_dynamo(wrapper)
    return wrapper


def with_wraps(function, note):
    return functools.wraps(function)(bare_closure(function, note))


def with_wrapt(function, note):
    def wrapper(wrapped, _instance, args, kwargs):
        note()
        result = wrapped(*args, **kwargs)
        return result  # noqa: RET504

    hide_from_dynamo(wrapper)
    return wrapt.FunctionWrapper(function, wrapper)


STYLES = (bare_closure, with_wraps, with_wrapt)
# Setters of shared state, which the patches exist to keep from being called beside other threads.
PREVENTED = {"set_fullgraph_compiled_frame_count", "set_eval_frame_override", "setstate"}
PREVENTED |= {"_set_default_dtype", "_set_deterministic_algorithms", "_set_fp32_precision_setter"}
PREVENTED |= {"_ensureCUDADeviceGuardSet"}  # on 2.11, after its first call
# One patch for each way of depending on what is wrapped. A soak runs the races of all.
CLOSE_TO_WRAPPERS = {
    *("compile_restores", "compile_turn", "export_builtins", "first_call", "fx_module_methods"),
    *("fx_trace_turn", "fx_tracing_flag", "python_random", "stance", "triton_tuning"),
}


def noting(called, label):
    def note():  # Dynamo traces this, so it is kept simple
        called[label] = True

    hide_from_dynamo(note)
    return note


class OtherPackage:
    def __init__(self, style, places):
        self.called, self._saved, self._wrappers = {}, {}, {}
        for place in places:
            self._saved[place] = found = inspect.getattr_static(*place)
            note = noting(self.called, f"{place[0].__name__}.{place[1]}")
            self._wrappers[place] = style(found, note) if callable(found) else Proxy(found)
            setattr(*place, self._wrappers[place])

    def assert_in_place(self):
        for (owner, name), found in holdings(self._wrappers).items():
            assert self.made(found), (owner, name, type(found))

    def made(self, found):
        parent = getattr(found, "_self_parent", None)  # FX puts back a wrapt wrapper's bound form
        return any(it is found or it is parent for it in self._wrappers.values())

    def unwrap(self):
        for place, saved in self._saved.items():
            setattr(*place, saved)


class Proxy(wrapt.ObjectProxy):
    """For Dynamo's lock."""


def edited_places():
    """Each function that an edit replaces or changes, as (owner, name)."""
    keep_cuda_stand_in_alive()
    for patch in PATCHES:
        with contextlib.suppress(ImportError):
            importlib.import_module(patch.module)
    # These are edited only for the length of a trace or compile.
    places = [(nn.Module, "__call__"), (nn.Module, "__getattr__"), (math, "pow")]
    places += [(random, "setstate"), (torch.cuda, "get_rng_state"), (torch.cuda, "set_rng_state")]
    with library.enabled(strict=True):
        for edit in library._REGISTRY._edits:
            if isinstance(edit, SetAttribute):
                places.append((edit._owner, edit._name))
            elif isinstance(edit, SwapCode):
                *path, name = edit.function.__qualname__.split(".")
                module = sys.modules[edit.function.__module__]
                places.append((functools.reduce(getattr, path, module), name))
        return [place for place in dict.fromkeys(places) if can_be_wrapped(*place)]


def can_be_wrapped(owner, name):
    found = inspect.getattr_static(owner, name)
    return name == "compile_lock" or (inspect.isroutine(found) and callable(found))


def holdings(places):
    return {(owner, name): vars(owner)[name] for owner, name in places}


def use_torch():
    """Reach most of what is patched, with another thread about, and check the results."""
    torch._dynamo.reset()
    gate = Gate()
    company = spawn_until(gate, gate.park)
    assert importlib.import_module("torch.fx") is torch.fx
    assert traced_modules() == ["first", "second"]
    assert torch.equal(make_fx(lambda x: x + 1)(X)(X), X + 1)
    compiled = torch.compile(lambda x: x + 1, backend="aot_eager", fullgraph=True)
    with torch.compiler.set_stance("fail_on_recompile"), pytest.raises(RuntimeError):
        compiled(X)
    with torch._dynamo.config.patch(verbose=True):
        assert torch.equal(compiled(X), X + 1)
    assert torch._dynamo.config.patch(verbose=True)(lambda: torch._dynamo.config.verbose)()
    assert torch.equal(compiled(X), X + 1)
    file = io.BytesIO()
    torch.export.save(torch.export.export(nn.ReLU(), (X,), strict=False), file)
    assert torch.equal(torch.export.load(file).module()(X), X.relu())
    gate.open()
    company.result(PATIENCE)


def calls_seen_by(package):
    package.called.clear()
    use_torch()
    return set(package.called)


def assert_called(package, expected):
    missed = {label.rpartition(".")[2] for label in expected - calls_seen_by(package)}
    assert not missed - PREVENTED, missed


def wrap_and_unwrap_in_each_order(style, places):
    with library.enabled(strict=True):
        expected_status = library.status()

    earlier = OtherPackage(style, places)
    expected_calls = calls_seen_by(earlier)
    assert len(expected_calls) > 40
    with library.enabled(strict=True):
        assert library.status() == expected_status
        assert_called(earlier, expected_calls)
    earlier.assert_in_place()

    with library.enabled(strict=True):
        ours = {place: it for place, it in holdings(places).items() if not earlier.made(it)}
        earlier.unwrap()  # which takes ours off too
        assert library.status() == expected_status
        assert all(vars(owner)[name] is it for (owner, name), it in ours.items())
        assert not (calls := calls_seen_by(earlier)), calls
        later = OtherPackage(style, places)
        assert library.status() == expected_status
        assert_called(later, expected_calls)
    later.assert_in_place()
    assert_called(later, expected_calls)
    later.unwrap()  # which puts ours back, now idle
    assert not (calls := calls_seen_by(later)), calls


def try_each_style():
    places = edited_places()
    use_torch()  # what torch does only once
    for style in STYLES:
        print(style.__name__, flush=True)
        wrap_and_unwrap_in_each_order(style, places)


def test_wrappers_keep_working_whoever_comes_or_goes_first():
    in_fresh_process(try_each_style)


def failed_races(before=(), after=(), unwrapped=()):
    """Run the races with these styles of wrapper made before `enable()`, after, and taken off."""
    places = edited_places()
    use_torch()  # once here, and not in each fork
    torch._dynamo.reset()

    def wrap(style):
        package = OtherPackage(style, places)
        # Even on stock torch, Dynamo's guards fail where one wrapper of a module hides wrapt's.
        places[:] = [(owner, name) for owner, name in places if owner is not nn.Module]
        return package

    for style in before:
        wrap(style)
    leaving = [wrap(style) for style in unwrapped]
    library.enable(strict=True)
    for package in leaving:
        package.unwrap()
        library.status()
    for style in after:
        wrap(style)
    races = [r for r in all_races() if not (r.slow or r.new_interpreter or r.why_not_here())]
    if "SOAK_ROUNDS" not in os.environ:
        races = {
            race.patch: race for race in races[::-1] if race.patch in CLOSE_TO_WRAPPERS
        }.values()
    return [race.name for race in races if not passes_in_a_fork(race.run)]


def passes_in_a_fork(scenario):
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    try:
        scenario()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def test_threads_stay_isolated_between_other_packages():
    assert in_fresh_process(failed_races, STYLES, STYLES, [bare_closure]) == []


@fresh
def test_a_wrapper_of_thread_start_does_not_make_torchs_helpers_company():
    library.enable(strict=True)
    for style in STYLES:
        OtherPackage(style, [(threading.Thread, "start")])
        helper, users = threading.Thread(), threading.Thread()
        exec("thread.start()", {"__name__": "torch._inductor.async_compile", "thread": helper})
        users.start()
        assert (helper in threads.helpers, users in threads.helpers) == (True, False)


@fresh
def test_a_wrapper_of_set_stance_does_not_make_a_block_hold_for_all_at_first():
    library.enable(strict=True)
    block, seen = torch._dynamo.decorators.set_stance, []
    spawn(Gate().park)
    block.__enter__ = with_wraps(
        block.__enter__, lambda: seen.append(torch._dynamo.eval_frame._stance.stance)
    )
    for style in STYLES:
        OtherPackage(style, [(block, "__init__")])
        with torch.compiler.set_stance("force_eager"):
            pass
    assert seen == ["default"] * len(STYLES)


@fresh
def test_a_wrapper_that_keeps_the_original_in_a_global_may_come_and_go():
    fx, other = torch.fx._symbolic_trace, {"calls": []}
    exec("def wrapper(): calls.append(1); return original()", other)

    def wrap():
        other["original"], fx._new_patcher = fx._new_patcher, other["wrapper"]

    def unwrap():
        fx._new_patcher = other["original"]

    def traces_under_lock():
        under_lock = []
        traced_modules(lambda: under_lock.append(library._GLOBAL_LOCK.is_mine()))
        return under_lock == [True]

    wrap()
    library.enable(strict=True)
    for change, calls in [(unwrap, []), (wrap, [1]), (unwrap, [])]:
        change()
        traced_modules()  # nobody asks for the status: the end of a trace mends, too
        other["calls"].clear()
        assert traces_under_lock()
        assert other["calls"] == calls


@fresh
def test_a_wrapper_that_hides_what_a_patch_needs_is_named():
    convert_frame = torch._dynamo.convert_frame
    lock = convert_frame.compile_lock

    class OnlyForWith:
        __enter__, __exit__ = lock.__enter__, lock.__exit__

    convert_frame.compile_lock = OnlyForWith()
    with pytest.warns(library.UnsupportedPatchWarning, match="compile_lock is not a re-entrant"):
        library.enable()
    assert library.status()["compile_turn"]["state"] == "unsupported"
    assert torch.equal(torch.compile(lambda x: x + 1, backend="eager")(X), X + 1)


def run_race(name):
    next(race for race in all_races() if race.name == name).run()


@fresh
def test_a_wrapper_with_the_name_of_torchs_function_is_not_taken_for_it():
    for module, name in [
        (torch._dynamo.convert_frame, "_compile"),
        (torch._dynamo.utils, "preserve_rng_state"),
    ]:
        other = {"original": getattr(module, name), "torch": torch}
        exec(f"def {name}(*args, **kwargs): return torch and original(*args, **kwargs)", other)
        setattr(module, name, other[name])
    library.enable(strict=True)
    run_race("torch_draws_beside_aot_autograd")
    run_race("the_same_first_call")


@fresh
def test_a_wrapper_may_call_a_method_through_its_class():
    library.enable(strict=True)
    fx = torch.fx._symbolic_trace
    for record in (fx._PatchedFnSetAttr, fx._PatchedFnSetItem):
        record.patch = lambda self, original=record.patch: original(self)
        record.revert = lambda self, original=record.revert: original(self)
    run_race("eager_module_beside_a_trace")
    run_race("warm_use_of_math_beside_a_trace")


@fresh
def test_our_wrappers_outlast_earlier_ones_that_hid_the_original():
    fx, convert_frame = torch.fx._symbolic_trace, torch._dynamo.convert_frame
    saved = {"original": fx._new_patcher}
    fx._new_patcher = lambda: saved["original"]()
    with mock.patch.object(convert_frame, "_compile", wraps=convert_frame._compile):
        library.enable(strict=True)
    fx._new_patcher = saved["original"]
    library.status()
    run_race("overlapping_symbolic_traces")
    run_race("the_same_first_call")


@fresh
def test_a_wrapper_may_hold_a_proxy_that_raises():
    class Unbound:
        def __call__(self): ...

        def __getattr__(self, name):
            raise RuntimeError("outside of a request")

    library.enable(strict=True)
    start, request = threading.Thread.start, Unbound()
    threading.Thread.start = lambda thread: (request, start(thread))[1]
    assert spawn(traced_modules).result(PATIENCE) == ["first", "second"]
    assert library.status()["thread_starts"]["state"] == "applied"
