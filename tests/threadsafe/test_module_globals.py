"""Smaller pieces of state, each of which one call sets for its own length."""

import math

import torch
from torch._dynamo import graph_bytecode_inputs
from torch._subclasses import FakeTensorMode
from torch.fx import _lazy_graph_module
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from tests.harness import PATIENCE, spawn
from torch_threadsafe_compile._mechanisms import patient_lock

from .support import (
    Counting,
    Pausing,
    X,
    check_race,
    compile_cold,
    first_in_first_out,
    forbid_waiting,
    traced_modules,
    while_parked,
)


def warm_use_of_math_beside_a_trace():
    compiled = torch.compile(lambda x: x * math.sqrt(4), backend="eager")
    compiled(X)
    forbid_waiting()
    assert torch.equal(while_parked(traced_modules, lambda: compiled(X)), X * 2)
    assert type(math) is type(patient_lock)


def test_warm_use_of_math_beside_a_trace():
    check_race(warm_use_of_math_beside_a_trace, "fx_math", "had to wait")


def compile_in_a_worker_of_traced_code():
    patient_lock.STALL_SECONDS = 0.05

    def work():
        compile_cold(lambda: None)
        return Pausing()(X)

    assert traced_modules(lambda: spawn(work).result(PATIENCE)) == ["first", "second"]


def test_compile_in_a_worker_of_traced_code():
    check_race(compile_in_a_worker_of_traced_code, "fx_current_patcher", "not installed as a sub")


def new_graph_beside_a_compile():
    def make():
        return _lazy_graph_module._make_graph_module(torch.nn.Module(), torch.fx.Graph())

    made = while_parked(compile_cold, make)
    assert not isinstance(made, _lazy_graph_module._LazyGraphModule), "got a lazy module"


def test_new_graph_beside_a_compile():
    check_race(new_graph_beside_a_compile, "fx_lazy_graph_flag", "got a lazy module")


def graph_module_built_beside_a_compile():
    graph, backend = torch.fx.symbolic_trace(lambda x: x.sin()).graph, Counting()
    module = while_parked(compile_cold, lambda: torch.fx.GraphModule(torch.nn.Module(), graph))
    outer = torch.compiler.disable(lambda x: module(x), recursive=False)
    torch.compile(lambda x: outer(x), backend=backend)(X)
    assert backend.runs, "ran eagerly"


def test_graph_module_built_beside_a_compile():
    check_race(graph_module_built_beside_a_compile, "graph_module_code", "ran eagerly")


def overlapping_compiled_modules():
    def call(pause):
        torch.compile(Pausing(), backend=Counting(on_run=pause))(X)

    first_in_first_out(call, call)
    assert not torch._dynamo.eval_frame._is_in_optimized_module(), "the flag is stuck"


def test_overlapping_compiled_modules():
    check_race(overlapping_compiled_modules, "optimized_module_flag", "the flag is stuck")


def graph_break_beside_a_strict_region():
    def strict(pause):
        with torch._dynamo.error_on_graph_break(True):
            pause()

    def function(x):
        torch._dynamo.graph_break()
        return x + 1

    compiled = torch.compile(function, backend="eager")
    assert torch.equal(while_parked(strict, lambda: compiled(X)), X + 1)


def test_graph_break_beside_a_strict_region():
    check_race(graph_break_beside_a_strict_region, "graph_break_flag", "Unsupported")


def overlapping_fake_kernels():
    pauses = []

    @torch.library.custom_op("threadsafe_tests::some_rows", mutates_args=())
    def some_rows(x: torch.Tensor) -> torch.Tensor:
        return x[:1].clone()

    @some_rows.register_fake
    def _(x):
        pauses.pop()()
        return x.new_empty(torch.library.get_ctx().new_dynamic_size())

    def call(pause):
        pauses.append(pause)
        with FakeTensorMode(shape_env=ShapeEnv()) as mode:
            size = some_rows(torch.ones(2)).size(0)
        assert size.node.shape_env is mode.shape_env, "got another thread's context"

    first_in_first_out(call, call)


def test_overlapping_fake_kernels():
    check_race(overlapping_fake_kernels, "fake_kernel_context", "another thread's context")


def graph_inputs_beside_a_compile():
    """These two calls are what a compiled frame, and then its graph, make for a stream."""
    stream = torch.Stream(device="cpu")
    graph_bytecode_inputs.store_user_object_weakrefs(stream)
    spawn(compile_cold, lambda: None).result(PATIENCE)
    assert graph_bytecode_inputs.get_external_object_by_index(0) is stream


def test_graph_inputs_beside_a_compile():
    check_race(graph_inputs_beside_a_compile, "graph_inputs", "Index not registered")


def steps_counted_beside_another_thread():
    """The part of CUDA graph trees that runs without a GPU."""
    from torch._inductor import cudagraph_trees as trees

    compiled, step = torch.compile(lambda x: x + 1, backend="eager"), trees.CUDAGraphTreeManager
    mine, before = trees.get_container(0), step.get_curr_generation()
    spawn(compiled, X).result(PATIENCE)
    spawn(torch.compiler.cudagraph_mark_step_begin).result(PATIENCE)
    assert step.get_curr_generation() == before, "another thread ended the step"
    compiled(X)
    assert step.get_curr_generation() > before
    assert spawn(trees.get_container, 0).result(PATIENCE) is not mine


def test_steps_counted_beside_another_thread():
    check_race(steps_counted_beside_another_thread, "cuda_graph_trees", "ended the step")
