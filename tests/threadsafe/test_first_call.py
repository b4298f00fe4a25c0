import threading

import pytest
import torch

import torch_threadsafe_compile as library
from tests.harness import PATIENCE, Gate, spawn, spawn_until

from .support import Counting, X, check_race, fresh, on_waiting


def call_together(function, gate, inputs):
    """Each call misses the cache before the first has compiled."""
    arrived = threading.Semaphore(0)
    futures = [spawn_until(gate, function, inputs[0])]
    on_waiting(arrived.release)
    for x in inputs[1:]:
        futures.append(spawn(function, x))
        assert arrived.acquire(timeout=PATIENCE)
    gate.open()
    return [future.result(PATIENCE) for future in futures]


def the_same_first_call():
    gate, threads = Gate(), 12
    backend = Counting(on_compile=gate.park)
    compiled = torch.compile(lambda x: x + 1, backend=backend, dynamic=False)
    for result in call_together(compiled, gate, [X] * threads):
        assert torch.equal(result, X + 1)
    assert (len(backend.compiles), len(backend.runs)) == (1, threads), "compiled more than once"
    compiled(X[0])
    assert len(backend.compiles) == 2, "the recompile limit is used up"


def test_the_same_first_call():
    check_race(the_same_first_call, "first_call", "compiled more than once|crashed")


@fresh
def test_first_calls_that_differ_get_graphs_of_their_own():
    library.enable(strict=True)
    gate = Gate()
    backend = Counting(on_compile=gate.park)
    compiled = torch.compile(lambda x: x * len(x), backend=backend, dynamic=False, fullgraph=True)
    inputs = [torch.ones(size) for size in (2, 3, 4)] * 4
    for x, result in zip(inputs, call_together(compiled, gate, inputs), strict=True):
        assert torch.equal(result, x * len(x))
    assert len(backend.compiles) == 3


@fresh
def test_the_recompile_limit_still_holds():
    library.enable(strict=True)
    torch._dynamo.config.recompile_limit, gate = 2, Gate()
    backend = Counting(on_compile=gate.park)
    compiled = torch.compile(lambda x: x + 1, backend=backend, dynamic=False, fullgraph=True)
    call_together(compiled, gate, [X] * 4)
    compiled(torch.ones(2))
    with pytest.raises(torch._dynamo.exc.FailOnRecompileLimitHit):
        compiled(torch.ones(3))
