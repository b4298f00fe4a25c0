"""What a compile saves and restores."""

import random
import threading

import pytest
import torch
from torch._dynamo.comptime import comptime

import torch_threadsafe_compile as library
from tests.harness import Gate, in_fresh_process, spawn, spawn_until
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


def seeded_run(with_library, with_idle_thread):
    """Compiles that draw for themselves: in a backend, in traced code and for a lazy module."""
    if with_library:
        library.enable(strict=True)
    if with_idle_thread:
        gate = Gate()
        spawn_until(gate, gate.park)
    random.seed(0)
    torch.manual_seed(0)
    lazy = torch.nn.LazyLinear(4)
    drawing_backend = backend_calling(lambda: (draw_torch(), random.random()))
    functions = [
        torch.compile(lambda x: x + torch.rand(4), backend=drawing_backend),
        torch.compile(lambda x: x * random.uniform(1, 2), backend="eager"),
        torch.compile(lambda x: torch.dropout(lazy(x), 0.5, True), backend="aot_eager"),
    ]
    results = [function(X).tolist() for function in functions for _ in range(2)]
    return results, draw_torch(), random.random()


@pytest.mark.parametrize("with_idle_thread", [False, True])
def test_a_seeded_run_is_that_of_stock_torch(with_idle_thread):
    if with_idle_thread and not threads._HAS_EXACT_CLOCKS:
        pytest.skip("needs exact CPU clocks for threads")
    stock = in_fresh_process(seeded_run, False, with_idle_thread)
    assert in_fresh_process(seeded_run, True, with_idle_thread) == stock


@fresh
def test_a_workers_own_draws_are_rewound_while_the_main_thread_waits():
    if not threads._HAS_EXACT_CLOCKS:
        return
    library.enable(strict=True)
    before = torch.get_rng_state()
    spawn(compile_cold, draw_torch).result()
    assert torch.equal(torch.get_rng_state(), before)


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
