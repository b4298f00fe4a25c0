"""The turn that traces and compiles take."""

import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch
import torch.export._trace

import torch_threadsafe_compile as library
from tests.harness import PATIENCE, Gate, beside, spawn, spawn_until
from torch_threadsafe_compile._mechanisms import patient_lock
from torch_threadsafe_compile._proof.races.support import (
    Counting,
    Pausing,
    X,
    backend_calling,
    compile_cold,
    export,
    traced_modules,
    while_parked,
)

from .support import fresh, library_log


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
    patient_lock._USUAL_LONG_WAITS = float("inf")  # the stall alone must make it a warning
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
    patient_lock._USUAL_LONG_WAITS = float("inf")
    log, gate, levels = library_log(), Gate(), []
    build = subprocess.Popen(["cat"], stdin=subprocess.PIPE)

    def note(record):
        levels.append(record.levelname)
        if record.levelname == "INFO":
            patient_lock._USUAL_LONG_WAITS = 1  # the build has now taken too long
        else:
            build.stdin.close()
        return True

    patient_lock.log.setLevel("INFO")
    patient_lock.log.addFilter(note)
    holder = spawn_until(gate, traced_modules, lambda: (gate.reached.set(), build.wait()))
    assert traced_modules() == holder.result(PATIENCE)
    assert "goes on waiting" in log.getvalue()
    assert "getting nowhere" not in log.getvalue()
    assert levels == ["INFO", "WARNING"]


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

    patient_lock.LONG_WAIT_SECONDS, log = 30, library_log()
    patient_lock.time = mock.Mock(monotonic=lambda: 20.0 * len(holds))  # nor is any hold long

    def hand_over(_timeout):
        holder.submit(lock.release).result()
        if len(holds) < 3 * patient_lock._LOOKS:
            holds.append(holder.submit(lock.acquire).result())

    with ThreadPoolExecutor(1) as holder:
        holder.submit(lock.acquire).result()
        lock._changed = mock.MagicMock(wait=hand_over)
        with lock:
            assert len(holds) == 3 * patient_lock._LOOKS
    assert log.getvalue() == ""
