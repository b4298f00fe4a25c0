import pytest
import torch
from torch import nn

import torch_threadsafe_compile as library
from tests.harness import ChildFailed, in_fresh_process
from torch_threadsafe_compile._turn import TURNS

X = torch.linspace(-1, 1, 8).reshape(2, 4)
FX_ERROR = "using FX to symbolically trace a dynamo-optimized function"


class Pausing(nn.Module):
    def __init__(self, pause=lambda: None):
        super().__init__()
        self.first, self.second, self.pause = nn.Linear(4, 4), nn.Linear(4, 4), pause

    def forward(self, x):
        x = self.first(x)
        self.pause()
        return self.second(x)


def traced_modules(pause=lambda: None):
    graph = torch.fx.symbolic_trace(Pausing(pause)).graph
    return [node.target for node in graph.nodes if node.op == "call_module"]


def backend_calling(hook):
    def backend(graph, _inputs):
        hook()
        return graph.forward

    return backend


def count_waiting_as_reached(gate):
    """A thread that must wait for its turn has come as far as it can."""
    wait = TURNS._wait

    def announce(*args):
        if TURNS._depths:
            gate.reached.set()
        wait(*args)

    TURNS._wait = announce


def check_race(race, patch, symptom):
    """The race is harmless with the library, and shows `symptom` with this one patch left out."""
    if in_fresh_process(_run_race, race, None)[patch]["state"] == "not needed":
        return
    with pytest.raises(ChildFailed, match=symptom):
        in_fresh_process(_run_race, race, patch)


def _run_race(race, left_out):
    registry = library._REGISTRY
    registry._patches = [patch for patch in registry._patches if patch.name != left_out]
    library.enable(strict=True)
    race()
    return library.status()


def fresh(test):
    """Run a test's body in a process of its own, since it changes torch for the whole process."""
    body_name = test.__qualname__ = f"_body_of_{test.__name__}"
    test.__globals__[body_name] = test

    def in_own_process():
        in_fresh_process(test)

    return in_own_process
