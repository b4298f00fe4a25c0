"""The turn that traces and compiles take."""

import inspect
import itertools
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch
import torch.export._trace

import torch_threadsafe_compile as library
from tests.harness import PATIENCE, Gate, beside, spawn, spawn_until
from torch_threadsafe_compile._mechanisms import fair_lock
from torch_threadsafe_compile._mechanisms.block import Block
from torch_threadsafe_compile._mechanisms.fair_lock import FairLock, Hold
from torch_threadsafe_compile._mechanisms.global_lock import GlobalLockGuard
from torch_threadsafe_compile._proof.races.support import (
    Counting,
    Pausing,
    X,
    backend_calling,
    compile_cold,
    count_waiting_as_reached,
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
    fair_lock.STALL_SECONDS = 0.05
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
    fair_lock.STALL_SECONDS = PATIENCE * 10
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
    fair_lock.STALL_SECONDS = PATIENCE * 10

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
    fair_lock.STALL_SECONDS, inner = 0.05, []
    result = compile_cold(lambda: inner.append(spawn(traced_modules).result(PATIENCE)))
    assert torch.equal(result, X + 1)
    assert inner == [["first", "second"]]


@fresh
def test_a_long_wait_logs_the_holders_stack():
    library.enable()
    fair_lock.STALL_SECONDS = fair_lock.LONG_WAIT_SECONDS = 0.05
    fair_lock._USUAL_LONG_WAITS = float("inf")  # the stall alone must make it a warning
    log, gate = library_log(), Gate()
    fair_lock.log.handlers[0].flush = gate.open

    def slow_backend():
        gate.park()

    holder = spawn_until(gate, compile_cold, slow_backend)
    assert torch.equal(compile_cold(lambda: None), holder.result(PATIENCE))
    assert "goes on waiting" in log.getvalue()
    assert "slow_backend" in log.getvalue()


@fresh
def test_an_inductor_pass_may_wait_for_a_worker_that_traces():
    library.enable()
    fair_lock.STALL_SECONDS, inner = 0.05, []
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
    fair_lock.STALL_SECONDS, log = 0.2, library_log()

    def trace_often():
        traced_modules()
        fair_lock.STALL_SECONDS = PATIENCE * 100  # the verdict must hold without another wait
        return [traced_modules() for _ in range(30)]

    def keep_busy():
        worker = spawn(trace_often)
        while not worker.done():
            Pausing()(X)
        assert worker.result() == [["first", "second"]] * 30

    compile_cold(keep_busy)
    assert log.getvalue().count("is stalled") == 1


@fresh
def test_a_holder_that_waits_for_a_build_is_not_stalled():
    library.enable()
    fair_lock.STALL_SECONDS, fair_lock.LONG_WAIT_SECONDS = 0.05, 1
    fair_lock._USUAL_LONG_WAITS = float("inf")
    log, gate, levels = library_log(), Gate(), []
    build = subprocess.Popen(["cat"], stdin=subprocess.PIPE)

    def note(record):
        levels.append(record.levelname)
        if record.levelname == "INFO":
            fair_lock._USUAL_LONG_WAITS = 1  # the build has now taken too long
        else:
            build.stdin.close()
        return True

    fair_lock.log.setLevel("INFO")
    fair_lock.log.addFilter(note)
    holder = spawn_until(gate, traced_modules, lambda: (gate.reached.set(), build.wait()))
    assert traced_modules() == holder.result(PATIENCE)
    assert "goes on waiting" in log.getvalue()
    assert "is stalled" not in log.getvalue()
    assert levels == ["INFO", "WARNING", "INFO"]  # the last says that the wait is over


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
    lock, log, mine = FairLock("a test"), library_log(), Hold()

    def hand_over(blocking=True, timeout=None):
        if blocking:
            lock.release(holds.pop(0))

    with ThreadPoolExecutor(1) as holder:
        holds = [holder.submit(Hold).result() for _ in range(3 * fair_lock._LOOKS)]
        fair_lock.time = mock.Mock(monotonic=lambda: -20.0 * len(holds))  # nor is any hold long
        fair_lock.time.clock_gettime.return_value = 0.0
        lock._holds, lock._waiters = holds[:1], holds[1:]
        for hold in holds:
            hold.wake.acquire()
        mine.wake = mock.Mock(acquire=hand_over)
        lock.acquire(mine)
    assert (holds, log.getvalue()) == ([], "")


def queue_up(lock, work, key=None):
    def hold_and_work():
        with Block(lambda: lock.holding(key)):
            return work()

    count_waiting_as_reached(gate := Gate())
    return spawn_until(gate, hold_and_work)


@fresh
def test_the_lock_goes_to_whoever_came_first_and_equal_keys_share_it():
    lock, order = FairLock("a test"), []
    with Block(lambda: lock.holding("a")):
        assert queue_up(lock, lambda: "shared", "a").result(PATIENCE) == "shared"
        for key in "bac":
            queue_up(lock, lambda key=key: order.append(key), key)
    with lock:
        assert order == list("bac")


@fresh
def test_a_busy_holder_is_not_stalled():
    fair_lock.STALL_SECONDS, lock, log = 0.2, FairLock("a test"), library_log()
    gate = Gate()

    def keep_busy():
        with lock:
            gate.reached.set()
            deadline = time.monotonic() + 5 * fair_lock.STALL_SECONDS
            while time.monotonic() < deadline:
                pass
            return len(lock.holds())

    holder = spawn_until(gate, keep_busy)
    with lock:
        assert holder.result(PATIENCE) == 1
    assert log.getvalue() == ""


@fresh
def test_a_cycle_of_locks_is_broken_at_the_one_that_is_not_the_turn():
    lock, log = FairLock("a test"), library_log()
    with GlobalLockGuard():
        other = queue_up(lock, lambda: GlobalLockGuard().around(lambda: "traced", None, (), {}))
        with lock:
            assert not other.done()
    assert other.result(PATIENCE) == "traced"
    assert "lock for a test is stalled" in log.getvalue()


@fresh
def test_an_interrupt_at_any_call_leaves_no_lock_held():
    """Python handles signals as a function starts, and as a call of C returns."""
    library.enable()
    lock = torch._dynamo.convert_frame.compile_lock

    def interrupt(frame, event, _argument):
        nonlocal events
        is_ours = frame.f_globals["__name__"].startswith(library.__name__)
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR  # `close` handles no signal
        is_chance = event == "c_return" or (event == "call" and not is_generator)
        if is_ours and is_chance and not (events := events - 1):
            raise KeyboardInterrupt

    for position in itertools.count(1):
        events = position
        try:
            sys.setprofile(interrupt)
            with lock:
                pass
        except KeyboardInterrupt:  # its traceback is still alive, as in a notebook
            assert not library._GLOBAL_LOCK.holds()
            assert not lock._is_owned()
            assert torch.autograd.is_multithreading_enabled()
        else:
            break
        finally:
            sys.setprofile(None)
    assert position > 20
