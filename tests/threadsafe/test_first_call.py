import pytest
import torch

import torch_threadsafe_compile as library
from tests.harness import Gate
from torch_threadsafe_compile._proof.races.dynamo import call_together
from torch_threadsafe_compile._proof.races.support import Counting, X

from .support import fresh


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
