import torch
from torch import nn

import torch_threadsafe_compile as library
from tests.harness import PATIENCE, Gate, beside, spawn
from torch_threadsafe_compile._mechanisms import fair_lock
from torch_threadsafe_compile._proof.races import Race
from torch_threadsafe_compile._proof.races.support import (
    Pausing,
    X,
    backend_calling,
    forbid_waiting,
    traced_modules,
)
from torch_threadsafe_compile._proof.trials import run_trial

from .support import fresh


class WithGraphBreak(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        x = self.linear(x)
        torch._dynamo.graph_break()
        return self.linear(x)


@fresh
def test_a_warm_module_neither_recompiles_nor_waits_beside_a_trace():
    library.enable()
    gate, compiles, module = Gate(), [], nn.Sequential(WithGraphBreak())
    compiled = torch.compile(module, backend=backend_calling(lambda: compiles.append(1)))
    expected, before = compiled(X), len(compiles)
    forbid_waiting()
    _, result = beside(gate, lambda: traced_modules(gate.park), lambda: compiled(X))
    assert torch.equal(result, expected)
    assert len(compiles) == before


@fresh
def test_a_compile_inside_a_trace_lifts_and_restores_the_patches():
    library.enable()
    before = dict(vars(nn.Module))
    lifted = []

    def pause():
        with torch.fx._symbolic_trace._maybe_revert_all_patches():
            lifted.append(vars(nn.Module)["__call__"] is before["__call__"])

    assert traced_modules(pause) == ["first", "second"]
    assert lifted == [True]
    assert vars(nn.Module) == before


def module_compiled_in_a_worker_of_traced_code():
    fair_lock.STALL_SECONDS, model, results = 0.05, Pausing(), []
    compiled = torch.compile(lambda x: model(x), backend="eager", fullgraph=True)
    traced_modules(lambda: results.append(spawn(compiled, X).result(PATIENCE)))
    assert torch.equal(results[0], model(X))


def test_module_compiled_in_a_worker_of_traced_code():
    """Not in the stress suite: without this patch, it is another of ours that Dynamo trips on."""
    race = Race(module_compiled_in_a_worker_of_traced_code, "fx_module_lookup", "_OnClass")
    assert run_trial(race, with_library=True, strict=True).failure is None
    assert run_trial(race, with_library=True, skip=[race.patch]).shows(race.symptom)
