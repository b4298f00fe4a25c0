"""Exiting while daemon threads are inside the library."""

import atexit
import os
import sys
import threading

import pytest
import torch

import torch_threadsafe_compile as library
from tests.harness import PATIENCE, Gate, run_script, spawn, spawn_until, wait
from torch_threadsafe_compile._mechanisms import fair_lock, rng_streams
from torch_threadsafe_compile._proof.races.exits import (
    during_finalization,
    exit_code_after,
    poll_for_good,
)
from torch_threadsafe_compile._proof.races.support import X

from .support import fresh

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these tests fork")


def require(condition):
    """At exit, a failed assertion would only be printed."""
    if not condition:
        os._exit(2)


@fresh
def test_a_thread_that_waits_to_compile_does_not_wake_during_finalization():
    """It would be unwound through Dynamo's C++ frame. On stock torch it sleeps through the exit."""

    def program():
        library.enable(strict=True)
        gate = Gate()
        spawn_until(gate, torch.compile(lambda x: x + 1, backend=lambda *_: gate.park()), X)
        fair_lock._look_at = note_waiter
        spawn(torch.compile(lambda x: x + 2, backend="eager"), X)
        wait(waits)
        sys.unraisablehook = lambda _: os._exit(3)  # the holder's blocks must not be closed
        during_finalization(outlast_a_wake_up)

    def note_waiter(holder, look_at=fair_lock._look_at):
        waiters.add(threading.get_native_id())
        waits.set()
        return look_at(holder)

    def outlast_a_wake_up():
        threading.Event().wait(0.5)
        require(all(os.path.exists(f"/proc/self/task/{waiter}") for waiter in waiters))

    waiters, waits = set(), threading.Event()
    assert exit_code_after(program) == 0


@fresh
def test_a_thread_may_be_in_a_random_operator_while_a_finalizer_draws():
    def program():
        library.enable(strict=True)
        drawing = threading.Event()
        kept.append(torch.get_rng_state())  # draws are counted, with the lock held
        rng_streams.DefaultGenerator._step_and_draw = lambda *_: poll_for_good(drawing)
        spawn(torch.rand, 1)
        wait(drawing)
        during_finalization(lambda: (threading.Event().wait(0.1), torch.rand(1)))

    kept = []
    assert exit_code_after(program) == 0


def test_kernels_and_daemon_threads_outlast_every_atexit_handler():
    run_script("""
        import atexit, os, threading

        @atexit.register
        def first_in_last_out():
            asked.set()
            worker.join()
            has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
            os._exit(not (drawn and has_kernel("aten::uniform_", "BackendSelect")))

        import torch, torch_threadsafe_compile
        torch_threadsafe_compile.enable(strict=True)
        asked, drawn = threading.Event(), []
        worker = threading.Thread(target=lambda: asked.wait() and drawn.append(torch.rand(1)))
        worker.daemon = True
        worker.start()
    """)


@fresh
def test_a_program_that_runs_the_atexit_handlers_itself_keeps_its_threads():
    library.enable(strict=True)
    gate = Gate()
    future = spawn_until(gate, gate.park)
    atexit._run_exitfuncs()
    gate.open()
    assert future.result(PATIENCE) is None
