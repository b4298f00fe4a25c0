"""Dynamo's caches are cleared, and the main thread returns, while other threads go on."""

import gc
import subprocess
import sys
import threading
import weakref

import torch
import torch._dynamo
from torch._dynamo.eval_frame import _debug_get_cache_entry_list, remove_from_cache

import torch_threadsafe_compile as library
from tests.harness import ROOT
from torch_threadsafe_compile._proof.interleaving import PATIENCE, Gate, spawn, spawn_parked
from torch_threadsafe_compile._proof.races.lifetimes import and_reuse_memory, pause_in_a_guard
from torch_threadsafe_compile._proof.races.support import (
    Counting,
    X,
    keep_cuda_stand_in_alive,
    while_parked,
)

from .support import fresh


def start():
    keep_cuda_stand_in_alive()
    library.enable(strict=True)


def double(x):
    return x * 2


def long_call(pause):
    torch.compile(lambda x: x + 1, backend=Counting(on_run=pause))(X)


@fresh
def test_a_reset_beside_an_idle_thread_frees_the_cache():
    start()
    spawn(threading.Event().wait)
    torch.compile(double, backend="eager")(X)
    torch._dynamo.reset()
    assert _debug_get_cache_entry_list(double.__code__) == []


@fresh
def test_resets_beside_a_call_use_up_no_limit_and_keep_nothing_after_it():
    start()
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1
    backend, codes = Counting(), []
    compiled = torch.compile(double, backend=backend, fullgraph=True)

    def compile_and_reset():
        for _ in range(3):
            compiled(X)
            codes.append(weakref.ref(_debug_get_cache_entry_list(double.__code__)[0].code))
            torch._dynamo.reset()

    while_parked(long_call, compile_and_reset)
    assert len(backend.compiles) == len(backend.runs) == 3
    gc.collect()
    assert [code() for code in codes] == [None] * 3


@fresh
def test_a_cache_is_removed_under_a_thread_that_waits_to_compile():
    start()
    gate, catcher = Gate(), torch._dynamo.convert_frame.CatchErrorsWrapper
    backend = Counting()
    compiled, callback = torch.compile(double, backend=backend), catcher.__call__

    def park_first(*args):
        gate.park()
        return callback(*args)

    catcher.__call__ = park_first
    future = spawn_parked(gate, compiled, X)
    _garbage = and_reuse_memory(lambda: remove_from_cache(double))
    gate.open()
    assert torch.equal(future.result(PATIENCE), X * 2)
    compiled(X)
    assert len(backend.compiles) == 1, "the entry went into a cache that had been freed"


@fresh
def test_a_reset_between_a_compile_and_its_entry():
    start()
    gate, catcher = Gate(), torch._dynamo.convert_frame.CatchErrorsWrapper
    compiled, callback = torch.compile(double, backend="eager"), catcher.__call__

    def park_after(*args):
        result = callback(*args)
        gate.park()
        return result

    catcher.__call__ = park_after
    future = spawn_parked(gate, compiled, X)
    torch._dynamo.reset()
    gate.open()
    assert torch.equal(future.result(PATIENCE), X * 2)
    assert torch.equal(compiled(X.double()), X.double() * 2)


@fresh
def test_an_entry_is_invalidated_under_a_lookup():
    start()
    kinds = [type("Kind", (), {"gain": 2})]

    def scale(x):
        return x * kinds[0].gain

    compiled = torch.compile(scale, backend="eager", dynamic=True)
    compiled(X)
    old = weakref.ref(kinds[0])
    guards = weakref.ref(_debug_get_cache_entry_list(scale.__code__)[0].guard_manager)

    def call(pause):
        pause_in_a_guard(pause)
        assert torch.equal(compiled(X), X * 2)

    def replace():
        kinds[0] = type("Kind", (), {"gain": 2})
        gc.collect()
        gc.collect()
        assert old() is None
        assert guards() is not None, "the guards were freed under the thread that runs them"

    while_parked(call, lambda: and_reuse_memory(replace))


AFTER_MAIN = """
import threading
import torch_threadsafe_compile as library
from torch_threadsafe_compile._patches import after_main

def work():
    threading.main_thread().join()
    import torch._dynamo
    from concurrent.futures import ThreadPoolExecutor
    from torch._inductor import async_compile, config

    config.compile_threads = 2
    print(async_compile.AsyncCompile.submit(lambda: "built").result())
    after_main._threads_still_start = lambda: False  # as on Python 3.12.0
    print(async_compile.AsyncCompile.submit(lambda: threading.current_thread().name).result())
    print(async_compile.AsyncCompile.use_process_pool())
    try:
        ThreadPoolExecutor().submit(print)
    except RuntimeError:
        print("refused")

library.enable(strict=True)
threading.Thread(target=work, name="worker").start()
"""


def test_the_first_import_of_torch_after_main_has_returned():
    command = [sys.executable, "-c", AFTER_MAIN]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE)
    assert run.stdout.split() == ["built", "worker", "False", "refused"], run.stderr
    assert run.returncode == 0
