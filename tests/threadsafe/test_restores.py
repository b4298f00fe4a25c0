"""What a compile saves and restores."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.comptime import comptime

import torch_threadsafe_compile as library
from tests.harness import Gate, in_fresh_process, spawn
from torch_threadsafe_compile._mechanisms import threads
from torch_threadsafe_compile._proof.races.restores import draw_torch
from torch_threadsafe_compile._proof.races.support import (
    X,
    backend_calling,
    compile_cold,
    while_parked,
)

from .support import fresh

PAUSES = []


@torch.compiler.allow_in_graph
def jitter(x):
    return x + random.random()


@torch.compiler.assume_constant_result
def constant():
    return random.random()


def seeded_run(with_library):
    """Compiles that draw for themselves: in a backend, in traced code and for a lazy module."""

    def beat():  # a thread that runs within the compile, and draws nothing
        if with_library:
            heartbeat.submit(int).result()

    if with_library:
        library.enable(strict=True)
        (heartbeat := ThreadPoolExecutor(1)).submit(int)
    random.seed(0)
    torch.manual_seed(0)
    lazy = torch.nn.LazyLinear(4)
    drawing_backend = backend_calling(lambda: (draw_torch(), random.random(), beat()))
    functions = [
        torch.compile(lambda x: x + torch.rand(4), backend=drawing_backend),
        torch.compile(lambda x: x * random.uniform(1, 2), backend=backend_calling(beat)),
        torch.compile(lambda x: jitter(x) * constant(), backend=backend_calling(beat)),
        torch.compile(lambda x: torch.dropout(lazy(x), 0.5, True), backend="aot_eager"),
    ]
    results = [function(X).tolist() for function in functions for _ in range(2)]
    return results, draw_torch(), random.random()


def test_a_seeded_run_beside_a_heartbeat_is_that_of_stock_torch():
    assert in_fresh_process(seeded_run, True) == in_fresh_process(seeded_run, False)


@fresh
def test_a_workers_own_draws_are_rewound_while_the_main_thread_waits():
    library.enable(strict=True)
    before = torch.get_rng_state(), random.getstate()
    spawn(compile_cold, lambda: (draw_torch(), random.shuffle([1, 2, 3]))).result()
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]


@fresh
def test_compiled_code_may_seed_and_change_settings():
    library.enable(strict=True)

    @torch.compile(backend="aot_eager")
    def function(x):
        torch.manual_seed(torch.initial_seed())
        with torch.random.fork_rng(devices=[]):
            x = x + torch.rand(4)
        torch.set_rng_state(torch.get_rng_state())
        return x - torch.rand(4)

    @torch.compile(backend="eager", fullgraph=True)
    def deterministic(x):
        torch.use_deterministic_algorithms(True)
        return x + 1

    torch.testing.assert_close(spawn(function, X).result(), X)
    assert torch.equal(spawn(deterministic, X).result(), X + 1)
    assert torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("through_dynamo_export", [False, True])
def test_a_setting_changed_beside_a_strict_export(through_dynamo_export):
    in_fresh_process(setting_changed_beside_a_strict_export, through_dynamo_export)


def setting_changed_beside_a_strict_export(through_dynamo_export):
    library.enable(strict=True)

    def export(pause):
        class Paused(torch.nn.Module):
            def forward(self, x):
                comptime(lambda _: PAUSES[0]())
                return x + 1

        PAUSES.append(pause)
        if through_dynamo_export:
            module, _ = torch._dynamo.export(Paused())(X)
        else:
            module = torch.export.export(Paused(), (X,), strict=True).module()
        assert torch.equal(module(X), X + 1)

    while_parked(export, lambda: torch.set_default_dtype(torch.float64))
    assert torch.get_default_dtype() == torch.float64


@fresh
def test_a_module_named_like_triton_starts_no_helper():
    library.enable(strict=True)
    gate = Gate()
    thread = threading.Thread(target=gate.park)
    exec("thread.start()", {"__name__": "triton_server", "thread": thread})
    assert not threads.single_threaded()
    gate.open()
