"""The patches that make traces and compiles take turns, and the turn itself."""

import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from math import sqrt
from unittest import mock

import pytest
import torch
import torch.export._trace
from functorch.compile import aot_function, get_aot_graph_name, make_boxed_func
from torch.fx.experimental import proxy_tensor

import torch_threadsafe_compile as library
from tests.harness import PATIENCE, Gate, beside, spawn, spawn_until, wait
from torch_threadsafe_compile._mechanisms import patient_lock

from .support import (
    Counting,
    Pausing,
    X,
    backend_calling,
    check_race,
    compile_cold,
    export,
    first_in_first_out,
    fresh,
    library_log,
    overlap_at,
    traced_modules,
    while_parked,
)


def trace_with_math(pause):
    def function(x):
        pause()
        return x * sqrt(x.size(0))

    return torch.fx.symbolic_trace(function)


def overlapping_symbolic_traces():
    for graph in first_in_first_out(trace_with_math, trace_with_math):
        assert torch.equal(graph(X), X * sqrt(2))


def test_overlapping_symbolic_traces():
    check_race(overlapping_symbolic_traces, "fx_trace_turn", "must be real number, not Proxy")


def overlapping_make_fx():
    for graph in overlap_at(
        proxy_tensor, "dispatch_trace", lambda: proxy_tensor.make_fx(lambda x: x * 2)(X)
    ):
        assert torch.equal(graph(X + 1), (X + 1) * 2)
    assert proxy_tensor._CURRENT_MAKE_FX_TRACER is None, "a finished tracer is still current"


def test_overlapping_make_fx():
    check_race(overlapping_make_fx, "make_fx_turn", "a finished tracer is still current")


def overlapping_exports():
    for program in overlap_at(
        torch.export._trace, "make_fake_inputs", lambda: torch.export.export(Pausing(), (X,))
    ):
        assert program.module()(X).shape == X.shape


def test_overlapping_exports():
    check_race(overlapping_exports, "export_turn", "_EXPORT_MODULE_HIERARCHY")


def overlapping_decompositions():
    programs = [torch.export.export(torch.nn.ReLU(), (X,)) for _ in range(2)]
    # By then each call has switched mkldnn off, and noted what to restore.
    for decomposed in overlap_at(
        torch.backends.nnpack, "set_flags", lambda: programs.pop().run_decompositions({})
    ):
        assert torch.equal(decomposed.module()(X), X.relu())
    assert torch.backends.mkldnn.enabled, "a backend stayed off"


def test_overlapping_decompositions():
    check_race(overlapping_decompositions, "decomposition_turn", "a backend stayed off")


def trace_beside_a_compile():
    real_sqrt, seen = sqrt, []

    def compile_and_look(pause):
        backend = backend_calling(lambda: (pause(), seen.append(sqrt)))
        return torch.compile(lambda x: x * 2**0.5, backend=backend)(X)

    result, _ = first_in_first_out(compile_and_look, trace_with_math)
    assert seen == [real_sqrt], "the compile saw the trace's patches"
    assert torch.equal(result, X * sqrt(2))


def test_trace_beside_a_compile():
    check_race(trace_beside_a_compile, "compile_turn", "the compile saw the trace's patches")


def overlapping_aot_functions():
    def compile_and_name(pause):
        def compiler(graph, _inputs):
            pause()
            names.append(get_aot_graph_name())
            return make_boxed_func(graph)

        names = []
        assert torch.equal(aot_function(lambda x: x + 1, compiler)(X), X + 1)
        return names[0]

    for name in first_in_first_out(compile_and_name, compile_and_name):
        assert "inference" in name, "the graph lost its name"


def test_overlapping_aot_functions():
    check_race(overlapping_aot_functions, "aot_autograd_turn", "the graph lost its name")


def overlapping_inductor_compiles():
    from torch._inductor import compile_fx
    from torch._inductor.utils import fresh_cache

    torch._inductor.config.compile_threads = 1
    graphs = [proxy_tensor.make_fx(lambda x: (x @ x.T,), tracing_mode="fake")(X) for _ in "ab"]

    def compile_and_run():
        graph = graphs.pop()
        inputs = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
        with torch._guards.tracing(torch._guards.TracingContext(inputs[0].fake_mode)):
            return compile_fx.compile_fx_inner(graph, inputs)([X])[0]

    with fresh_cache():
        results = overlap_at(compile_fx, "fx_codegen_and_compile", compile_and_run)
    torch.testing.assert_close(results, (X @ X.T, X @ X.T))


def test_overlapping_inductor_compiles():
    check_race(overlapping_inductor_compiles, "inductor_turn", "in begin_compile")


def backward_in_a_compile_beside_a_first_backward():
    """The GPU deadlock: a compile needs the autograd thread, which needs the compile lock."""
    from torch._inductor import compile_fx

    x = torch.ones(4, device="cuda", requires_grad=True)
    gate, autograd_is_compiling = Gate(), threading.Event()
    compile_backward = compile_fx.compile_fx_backward

    def announce(*args, **kwargs):
        autograd_is_compiling.set()
        return compile_backward(*args, **kwargs)

    compile_fx.compile_fx_backward = announce
    with torch._inductor.config.patch(force_disable_caches=True, compile_threads=1):
        loss = torch.compile(lambda x: x.sin().sum())(x)
    eager_loss = x.cos().sum()
    backend = backend_calling(lambda: (gate.park(), torch.autograd.grad(eager_loss, x)))
    compiling = spawn_until(gate, torch.compile(lambda x: x + 1, backend=backend), X)
    backward = spawn(loss.backward)
    wait(autograd_is_compiling)
    gate.open()
    compiling.result(30)
    backward.result(PATIENCE)
    assert torch.allclose(x.grad, x.cos())


@pytest.mark.gpu
def test_backward_in_a_compile_beside_a_first_backward():
    check_race(backward_in_a_compile_beside_a_first_backward, "compile_turn", "TimeoutError")


@fresh
def test_only_the_turn_runs_without_autograd_threads():
    library.enable()
    uses_threads, inside = torch._C._is_multithreading_enabled, []
    gate = Gate()
    backend = backend_calling(lambda: (inside.append(uses_threads()), gate.park()))

    def compile_then_read():
        torch.compile(lambda x: x + 1, backend=backend)(X)
        return uses_threads()

    afterwards, elsewhere = beside(gate, compile_then_read, uses_threads)
    assert (inside, afterwards, elsewhere) == ([False], True, True)


@fresh
def test_traced_code_may_wait_for_a_worker_that_traces():
    library.enable()
    patient_lock.STALL_SECONDS = 0.05
    log = library_log()
    inner = []

    def wait_for_workers():
        inner.append(spawn(traced_modules).result(PATIENCE))
        inner.append(spawn(torch.compile(lambda x: x + 1, backend="eager"), X).result(PATIENCE))

    assert traced_modules(wait_for_workers) == ["first", "second"]
    assert inner[0] == ["first", "second"]
    assert torch.equal(inner[1], X + 1)
    assert "wait_for_workers" in log.getvalue()


@fresh
def test_a_forked_child_does_not_wait_for_its_parents_trace():
    library.enable()
    patient_lock.STALL_SECONDS = PATIENCE * 10
    gate = Gate()

    def trace_in_a_child():
        if (child := os.fork()) == 0:
            in_a_new_thread = spawn(Pausing(), X).exception()  # may reuse the tracing thread's id
            os._exit(bool(in_a_new_thread) or traced_modules() != ["first", "second"])
        return os.waitpid(child, 0)[1]

    _, status = beside(gate, lambda: traced_modules(gate.park), trace_in_a_child)
    assert status == 0


@fresh
def test_a_forked_child_does_not_wait_for_its_parents_compile():
    library.enable()
    patient_lock.STALL_SECONDS = PATIENCE * 10

    def compile_in_a_child():
        if (child := os.fork()) == 0:
            signal.alarm(PATIENCE)
            backend = Counting()
            torch.compile(lambda x: x + 2, backend=backend)(X)
            torch._dynamo.reset()
            os._exit(len(backend.runs) != 1 or torch.compiler.is_compiling())
        return os.waitpid(child, 0)[1]

    assert while_parked(compile_cold, compile_in_a_child) == 0


@fresh
def test_a_backend_may_wait_for_a_worker_that_traces():
    library.enable()
    patient_lock.STALL_SECONDS, inner = 0.05, []
    result = compile_cold(lambda: inner.append(spawn(traced_modules).result(PATIENCE)))
    assert torch.equal(result, X + 1)
    assert inner == [["first", "second"]]


@fresh
def test_a_long_wait_logs_the_holders_stack():
    library.enable()
    patient_lock.STALL_SECONDS = patient_lock.LONG_WAIT_SECONDS = 0.05
    log, gate = library_log(), Gate()
    patient_lock.log.handlers[0].flush = gate.open

    def slow_backend():
        gate.park()

    holder = spawn_until(gate, compile_cold, slow_backend)
    assert torch.equal(compile_cold(lambda: None), holder.result(PATIENCE))
    assert "goes on waiting" in log.getvalue()
    assert "slow_backend" in log.getvalue()


@fresh
def test_an_inductor_pass_may_wait_for_a_worker_that_traces():
    library.enable()
    patient_lock.STALL_SECONDS, inner = 0.05, []
    options = {
        "post_grad_custom_post_pass": lambda _: inner.append(
            spawn(traced_modules).result(PATIENCE)
        ),
        "compile_threads": 1,
    }
    assert torch.equal(torch.compile(lambda x: x @ x.T, options=options)(X), X @ X.T)
    assert inner == [["first", "second"]]


@fresh
def test_a_backend_may_keep_busy_until_its_worker_has_traced_many_times():
    library.enable()
    patient_lock.STALL_SECONDS, log = 0.2, library_log()

    def trace_often():
        traced_modules()
        patient_lock.STALL_SECONDS = PATIENCE * 100  # the verdict must hold without another wait
        return [traced_modules() for _ in range(30)]

    def keep_busy():
        worker = spawn(trace_often)
        while not worker.done():
            Pausing()(X)
        assert worker.result() == [["first", "second"]] * 30

    compile_cold(keep_busy)
    assert log.getvalue().count("getting nowhere") == 1


@fresh
def test_a_holder_that_waits_for_a_build_is_not_stalled():
    library.enable()
    patient_lock.STALL_SECONDS, patient_lock.LONG_WAIT_SECONDS = 0.05, 1
    log, gate = library_log(), Gate()
    build = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    patient_lock.log.handlers[0].flush = build.stdin.close
    holder = spawn_until(gate, traced_modules, lambda: (gate.reached.set(), build.wait()))
    assert traced_modules() == holder.result(PATIENCE)
    assert "goes on waiting" in log.getvalue()
    assert "getting nowhere" not in log.getvalue()


@fresh
def test_a_forked_child_is_rid_of_its_parents_export():
    library.enable()
    before = max, vars(torch.nn.Module)["__call__"]

    def look_in_a_child():
        if (child := os.fork()) == 0:
            os._exit((max, vars(torch.nn.Module)["__call__"]) != before)
        return os.waitpid(child, 0)[1]

    assert while_parked(export, look_in_a_child) == 0


@fresh
def test_a_lock_that_changes_hands_is_not_stalled():
    """Each look finds a holder at one and the same line, but every hold is a new one."""
    patient_lock.STALL_SECONDS, lock, holds = 1e-9, patient_lock.PatientLock("a test"), []

    def hand_over(_timeout):
        holder.submit(lock.release).result()
        if len(holds) < 3 * patient_lock._LOOKS:
            holds.append(holder.submit(lock.acquire).result())

    with ThreadPoolExecutor(1) as holder:
        holder.submit(lock.acquire).result()
        lock._changed = mock.MagicMock(wait=hand_over)
        with lock:
            assert len(holds) == 3 * patient_lock._LOOKS
