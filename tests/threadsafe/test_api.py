import functools
import importlib
import json
import pickle
import sys
import threading
import types
import warnings

import pytest
import torch
from torch import nn
from torch.fx import _symbolic_trace as fx

import torch_threadsafe_compile as library
from tests.harness import PATIENCE, ROOT, Gate, beside, run_script, spawn, spawn_until
from torch_threadsafe_compile._patch import Patch, Unsupported
from torch_threadsafe_compile._patches import PATCHES
from torch_threadsafe_compile._proof.races.support import FX_ERROR, X, traced_modules
from torch_threadsafe_compile._registry import Registry

from .support import fresh, library_log, snapshot, states


def test_patches_land_on_import_and_nothing_imports_torch():
    result = run_script("""
        import sys
        import torch_threadsafe_compile as library
        library.enable(strict=True)
        assert "torch" not in sys.modules
        early = [name for name, patch in library.status().items() if patch["state"] != "pending"]
        assert early == ["imports_after_main"]
        import torch
        assert library.status()["fx_module_methods"]["state"] == "applied"
        assert library.status()["compile_turn"]["state"] == "pending"
        torch.fx.symbolic_trace(torch.nn.ReLU())
        assert "torch._dynamo" not in sys.modules
        import torch._dynamo
        assert library.status()["compile_turn"]["state"] == "applied"
    """)
    assert "torch_threadsafe_compile" not in result.stdout + result.stderr


def test_a_hook_does_nothing_after_disable():
    run_script("""
        import types
        import torch_threadsafe_compile as library
        library.enable()
        library.disable()
        import torch
        assert type(torch.fx._symbolic_trace) is types.ModuleType
        library.enable()
        assert library.status()["fx_module_methods"]["state"] == "applied"
    """)


def test_the_library_needs_only_wrapt_and_the_trainer_waits_with_torch():
    run_script("""
        import sys, threading
        before = set(sys.modules)
        import torch_threadsafe_compile
        added = {name.split(".")[0] for name in set(sys.modules) - before}
        assert added - sys.stdlib_module_names == {"torch_threadsafe_compile", "wrapt"}, added
        import dflash_reference
        assert "torch" not in sys.modules and threading.active_count() == 1
    """)


@fresh
def test_users_are_counted():
    assert states() == {"disabled"}
    library.disable()  # a stray call takes nothing from later users
    library.enable()
    library.enable()
    library.disable()
    assert "applied" in states()
    library.disable()
    assert states() == {"disabled"}
    assert json.loads(json.dumps(library.status())) == library.status()


@fresh
def test_enabled_nests_decorates_and_survives_exceptions():
    @library.enabled()
    def recurse(depth):
        if depth:
            with pytest.raises(ZeroDivisionError):
                recurse(depth - 1)
        assert "applied" in states()
        return 1 / 0

    with pytest.raises(ZeroDivisionError):
        recurse(2)
    assert states() == {"disabled"}


@fresh
def test_enabled_may_be_left_in_any_order_by_several_threads():
    gates = [Gate(), Gate()]
    users = [spawn_until(gate, library.enabled()(gate.park)) for gate in gates]
    for gate, user in zip(gates, users, strict=True):
        assert "applied" in states()
        gate.open()
        user.result(PATIENCE)
    assert states() == {"disabled"}


@fresh
def test_threads_that_keep_entering_and_tracing_leave_torch_as_it_was():
    traced_modules()
    before, start = snapshot(), threading.Barrier(4)
    sys.setswitchinterval(1e-5)

    def work():
        start.wait()
        for _ in range(25):
            with library.enabled(strict=True):
                assert traced_modules() == ["first", "second"]
                assert isinstance(nn.Linear(4, 4)(X), torch.Tensor)

    for future in [spawn(work) for _ in range(4)]:
        future.result(PATIENCE)
    assert snapshot() == before


@fresh
def test_disable_restores_everything():
    torch.compile(lambda x: x + 1, backend="aot_eager")(X)
    before = snapshot()
    with library.enabled():
        assert snapshot() != before
        torch.compile(lambda x: x + 2, backend="aot_eager")(X)
    assert snapshot() == before


@fresh
def test_disable_keeps_the_wrapper_that_dynamo_added_after_us():
    original = fx.Tracer.trace
    with library.enabled():
        torch.compile(lambda x: x + 1, backend="eager")(X)
        dynamos = fx.Tracer.trace
    assert fx.Tracer.trace is dynamos
    assert dynamos.__wrapped__ is original
    assert traced_modules() == ["first", "second"]


@fresh
def test_disable_keeps_a_wrapper_that_another_package_put_over_ours():
    calls = []
    with library.enabled():
        ours = fx._new_patcher
        fx._new_patcher = theirs = functools.wraps(ours)(lambda: (calls.append(1), ours())[1])
    assert fx._new_patcher is theirs
    traced_modules(lambda: calls.append(library._GLOBAL_LOCK.holds()))
    assert calls == [1, []]


@fresh
def test_enable_finds_a_function_that_another_package_has_hidden():
    trace = fx.Tracer.trace
    fx.Tracer.trace = lambda *args, **kwargs: trace(*args, **kwargs)
    library.enable(strict=True)
    gate = Gate()
    _, tracing = beside(gate, lambda: traced_modules(gate.park), fx.is_fx_symbolic_tracing)
    assert tracing is False


@fresh
def test_the_last_disable_waits_for_a_trace_under_way():
    gate, compiled = Gate(), torch.compile(lambda x: x + 1, backend="eager")
    compiled(X)
    before = snapshot()
    library.enable()

    def park_then_call():
        gate.park()
        with pytest.raises(RuntimeError, match=FX_ERROR):
            compiled(X)

    def disable_then_call():
        library.disable()
        assert "under way" in library.status()["fx_module_methods"]["reason"]
        return compiled(X)

    modules, result = beside(gate, lambda: traced_modules(park_then_call), disable_then_call)
    assert modules == ["first", "second"]
    assert torch.equal(result, X + 1)
    assert states() == {"disabled"}
    assert snapshot() == before


@fresh
def test_a_trace_that_began_before_enable_ends_cleanly():
    for meanwhile in (library.enabled()(lambda: None), library.enable):
        gate, call = Gate(), vars(nn.Module)["__call__"]
        modules, _ = beside(gate, functools.partial(traced_modules, gate.park), meanwhile)
        assert modules == ["first", "second"]
        assert vars(nn.Module)["__call__"] is call
        assert not fx.is_fx_symbolic_tracing()


@fresh
def test_an_unsupported_patch_touches_nothing_and_warns_once():
    del fx._PatchedFnSetAttr.revert
    patch = vars(fx._PatchedFnSetAttr)["patch"]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        library.enable()
        library.disable()
        library.enable()
    (warning,) = caught
    assert warning.category is library.UnsupportedPatchWarning
    assert warning.filename == __file__
    assert library.status()["fx_module_methods"] == {
        "state": "unsupported",
        "reason": "_PatchedFnSetAttr has no revert",
    }
    assert vars(fx._PatchedFnSetAttr)["patch"] is patch
    assert library.status()["fx_trace_turn"]["state"] == "applied"


@fresh
def test_strict_raises_and_does_not_count():
    del fx._PatchedFnSetAttr.revert
    before = snapshot()
    with pytest.raises(library.UnsupportedPatchError, match="fx_module_methods"):
        library.enable(strict=True)
    assert states() == {"disabled"}
    assert snapshot() == before


@fresh
def test_strict_covers_later_imports_only_while_its_user_lasts():
    def refuse(_module):
        raise Unsupported("too new")

    registry = Registry([Patch("first", "colorsys", refuse), Patch("second", "wave", refuse)])
    library._REGISTRY = registry
    for name in ("colorsys", "wave"):
        sys.modules.pop(name, None)
    library.enable()
    with library.enabled(strict=True), pytest.raises(library.UnsupportedPatchError, match="first"):
        importlib.import_module("colorsys")
    with pytest.warns(library.UnsupportedPatchWarning, match="too new"):
        importlib.import_module("wave")


@fresh
def test_a_module_that_slipped_past_its_hook_is_patched_on_the_next_call():
    library._REGISTRY = Registry([Patch("late", "slipped", lambda _module: [])])
    library.enable()
    sys.modules["slipped"] = types.ModuleType("slipped")
    assert states() == {"applied"}


@fresh
def test_code_that_differs_from_its_source_is_left_alone():
    function = fx._maybe_revert_all_patches.__wrapped__
    function.__code__ = function.__code__.replace(co_consts=(*function.__code__.co_consts, 7))
    with pytest.raises(library.UnsupportedPatchError, match="differs from its source"):
        library.enable(strict=True)


@fresh
def test_patches_stand_aside_where_torch_has_the_fix():
    library.enable(strict=True)
    for name, fixed_in in {"fx_tracing_flag": "2.14", "compiler_flags": "2.16"}.items():
        expected = "not needed" if torch.__version__ >= fixed_in else "applied"
        assert library.status()[name]["state"] == expected


@fresh
def test_a_patch_can_be_left_out_by_name():
    with library.enabled():
        with library.enabled(skip="dispatch_mode_flags"):
            assert library.status()["dispatch_mode_flags"]["state"] == "skipped"
            assert type(torch.utils._python_dispatch) is types.ModuleType
        assert library.status()["dispatch_mode_flags"]["state"] == "applied"
    with pytest.raises(ValueError, match="Did you mean 'stance'"):
        library.enable(skip=["stances"])
    assert states() == {"disabled"}


@fresh
def test_torch_works_with_any_one_patch_left_out():
    for patch in PATCHES:
        with library.enabled(strict=True, skip=[patch.name]):
            torch._dynamo.reset()
            compiled = torch.compile(lambda x: x + 1, backend="eager", fullgraph=True)
            assert torch.equal(spawn(compiled, X).result(PATIENCE), X + 1), patch.name
            assert traced_modules() == ["first", "second"], patch.name


def test_the_docs_list_every_patch():
    page = (ROOT / "docs/library/patches.md").read_text()
    assert [patch.name for patch in PATCHES if f"`{patch.name}`" not in page] == []


@fresh
def test_a_patched_module_pickles_by_name():
    library.enable(strict=True)
    assert pickle.loads(pickle.dumps(torch.fx.traceback)) is torch.fx.traceback


@fresh
def test_code_that_has_become_hot_still_gets_its_threads_value():
    library.enable(strict=True)
    with torch.fx.traceback.preserve_node_meta():
        assert all(torch.fx.traceback.should_preserve_node_meta for _ in range(1000))


@fresh
def test_a_python_without_the_gil_gets_one_warning():
    sys._is_gil_enabled, log = lambda: False, library_log()
    library.enable()
    library.enable()
    assert log.getvalue().count("PYTHON_GIL=1") == 1


@fresh
def test_a_patch_is_left_out_with_one_that_it_needs():
    patches = [
        Patch("base", "json", lambda _: []),
        Patch("top", "sys", lambda _: [], needs=("base",)),
    ]
    library._REGISTRY = Registry(patches)
    with library.enabled(skip="base"):
        assert library.status()["top"]["state"] == "skipped"
        assert library.status()["top"]["reason"].startswith("it needs base")
    with library.enabled():
        assert states() == {"applied"}


def test_what_a_patch_needs_comes_before_it():
    for index, patch in enumerate(PATCHES):
        assert set(patch.needs) <= {earlier.name for earlier in PATCHES[:index]}, patch.name
