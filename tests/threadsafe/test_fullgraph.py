import random

import torch
import torch.utils.flop_counter

import torch_threadsafe_compile as library
from tests.harness import PATIENCE, Gate, in_fresh_process, spawn, spawn_until
from torch_threadsafe_compile._proof.races.dynamo import (
    fullgraph_call,
    graphs_run_for_a_break,
    with_a_break,
)
from torch_threadsafe_compile._proof.races.support import (
    Counting,
    X,
)

from .support import fresh


def outcomes_of_fullgraph_calls(with_library):
    """What the globals in C are there for, in a worker, where the library emulates them."""
    if with_library:
        library.enable(strict=True)
    graphs_run_for_a_break()  # on torch 2.11, a first compile in a worker is a crash of its own

    def helper(x):
        return x.sin()

    def calls_a_helper():
        backend = Counting(on_run=lambda: len(backend.runs) < 2 and helper(X))
        compiled = torch.compile(lambda x: x + 1, backend=backend, fullgraph=True)
        compiled(X), compiled(X)
        return len(backend.compiles), len(backend.runs)

    def skipped_frame():
        function = torch._dynamo.decorators.skip(lambda x: x + 2)
        return torch.compile(function, backend="eager", fullgraph=True)(X).tolist()

    def under_a_dispatch_mode():
        with torch.utils.flop_counter.FlopCounterMode(display=False):
            return torch.compile(lambda x: x + 3, backend="eager", fullgraph=True)(X).tolist()

    def breaks():
        return torch.compile(with_a_break, backend="eager", fullgraph=True)(X)

    futures = map(spawn, (calls_a_helper, skipped_frame, under_a_dispatch_mode, breaks))
    return [type(f.exception(PATIENCE)).__name__ if f.exception() else f.result() for f in futures]


def test_fullgraph_means_what_it_does_on_stock_torch():
    stock = in_fresh_process(outcomes_of_fullgraph_calls, False)
    assert stock[-1] == "Unsupported"
    assert in_fresh_process(outcomes_of_fullgraph_calls, True) == stock


@fresh
def test_a_warm_fullgraph_call_does_not_restore_pythons_generator():
    """A restore would undo what other threads drew since the save."""
    library.enable(strict=True)
    compiled, restores = torch.compile(lambda x: x + 1, backend="eager", fullgraph=True), []
    compiled(X)
    random.setstate = restores.append
    assert torch.equal(spawn(compiled, X).result(PATIENCE), X + 1)
    assert restores == []


@fresh
def test_a_fullgraph_call_may_span_enable_or_disable():
    assert graphs_run_for_a_break() == 2
    for change in (library.enable, library.disable):
        gate = Gate()
        call = spawn_until(gate, fullgraph_call, gate.park)
        change()
        gate.open()
        assert torch.equal(call.result(PATIENCE), X + 1)
        assert graphs_run_for_a_break() == 2
