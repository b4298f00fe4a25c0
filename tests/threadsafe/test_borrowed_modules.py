"""A model that is exported, or called with other weights, beside other threads behaves as alone."""

import contextlib
import functools

import pytest
import torch
from torch import nn
from torch.func import functional_call

import torch_threadsafe_compile as library
from tests.harness import Gate, spawn_until
from torch_threadsafe_compile._proof.races.support import Counting, X, while_parked

from .support import fresh, library_log


def enable_in_company():
    library.enable(strict=True)
    gate = Gate()
    spawn_until(gate, gate.park)


REGISTRY = {}


class Tangled(nn.Module):
    """It reaches its own weights in every way that does not begin at `self`."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.norm = nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.second.weight = self.first.weight
        self.method, self.listed = self.first.forward, [self.second]
        self.closure = lambda x: x * sum(weight.sum() for weight in self.second.parameters())
        self.first.forward = functools.partial(nn.Linear.forward, self.first)
        self.second.register_forward_hook(lambda _module, _args, y: y + REGISTRY["it"].first.bias)
        REGISTRY["it"] = self

    def forward(self, x):
        return self.norm(self.listed[0](self.closure(self.method(self.first(x))))) + self.first.bias


def gradients(model):
    weights = {name: (it.detach() + 1).requires_grad_() for name, it in model.named_parameters()}
    output = functional_call(model, weights, X)
    output = output[0] if isinstance(output, tuple) else output
    return [output, *torch.autograd.grad(output.pow(3).sum(), list(weights.values()))]


@fresh
def test_functional_call_gives_what_it_gives_in_place():
    compiled_part = nn.Sequential(nn.Linear(4, 4))
    compiled_part[0].compile(backend="eager")
    models = [
        Tangled(),
        nn.GRU(4, 4),
        nn.utils.spectral_norm(nn.Linear(4, 4)).eval(),
        nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
        torch.fx.symbolic_trace(nn.Sequential(nn.Linear(4, 4))),
        torch.compile(nn.Linear(4, 4), backend=(backend := Counting())),
        torch.compile(Pair(), backend=backend),
        compiled_part,
    ]
    expected = list(map(gradients, models))
    enable_in_company()
    compiles = []
    for _ in range(2):
        for model, results in zip(models, expected, strict=True):
            assert all(map(torch.equal, gradients(model), results)), model
        compiles.append(len(backend.compiles))
    assert compiles[0] == compiles[1]


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.second(self.first(x))


@fresh
def test_what_a_functional_call_assigns_stays_assigned():
    class Counts(nn.Module):
        def __init__(self):
            super().__init__()
            self.lazy, self.rnn, self.calls = nn.LazyLinear(4), nn.RNN(4, 4), 0
            self.register_buffer("total", torch.zeros(()))
            self.register_buffer("given", torch.zeros(()))

        def forward(self, x):
            self.calls, self.total, self.given = self.calls + 1, self.total + 1, self.given + 1
            return self.rnn(self.lazy(x))

    enable_in_company()
    model, given = Counts(), {"given": torch.ones(()), "rnn.bias_ih_l0": torch.ones(4)}
    functional_call(model, given, X)
    assert (model.calls, model.total, model.given, given["given"]) == (1, 1, 0, 2)
    assert type(model.lazy) is nn.Linear and not model.lazy._forward_pre_hooks
    assert all(type(weight) is nn.Parameter for weight in model.rnn._flat_weights)
    with pytest.raises(RuntimeError):
        functional_call(model, given, torch.ones(2, 3))
    assert (model.calls, model.given) == (2, 0)


@fresh
def test_functional_call_still_compiles_whole():
    enable_in_company()
    model, weights = Pair(), {"first.bias": torch.ones(4)}

    def call(x):
        return functional_call(model, weights, x)

    assert torch.equal(torch.compile(call, backend="eager", fullgraph=True)(X), call(X))


@fresh
def test_an_export_of_the_copy_is_that_of_the_model():
    def exported(model, strict):
        program = torch.export.export(model, (X,), strict=strict)
        stacks = [node.meta.get("nn_module_stack", {}).values() for node in program.graph.nodes]
        weights = {name: weight.data_ptr() for name, weight in program.state_dict.items()}
        return str(program.graph), str(program.graph_signature), list(map(list, stacks)), weights

    class Calls(Pair):
        def forward(self, x):
            return functional_call(self.first, {"bias": x[0]}, x)

    cases = [(Tangled(), False), (Pair(), True), (Calls(), False)]
    expected = [exported(*case) for case in cases]
    enable_in_company()
    assert [exported(*case) for case in cases] == expected


@fresh
def test_a_warm_model_beside_its_strict_export():
    library.enable(strict=True)
    model, backend = Pair(), Counting()
    compiled = torch.compile(model, backend=backend)
    expected = compiled(X)

    def export(pause):
        reparametrize = torch.nn.utils.stateless._reparametrize_module

        @contextlib.contextmanager
        def pausing(*args, **kwargs):
            with reparametrize(*args, **kwargs):
                pause()
                yield

        torch.nn.utils.stateless._reparametrize_module = pausing
        torch.export.export(model, (X,), strict=True, preserve_module_call_signature=("first",))

    assert all(
        torch.equal(it, expected) for it in while_parked(export, lambda: [model(X), compiled(X)])
    )
    # On 2.9 a strict export drops the compiled code of its model's class, in one thread too.
    assert len(backend.compiles) == (1 if torch.__version__ >= "2.10" else 2)


@fresh
def test_a_model_that_cannot_be_copied_is_named_once():
    class Owner(Pair):
        def __del__(self):
            freed.append(self)

    model, freed, log = Owner(), [], library_log()
    expected = gradients(model)
    enable_in_company()
    for _ in range(2):
        assert all(map(torch.equal, gradients(model), expected))
    assert not freed and log.getvalue().count("Owner cannot be copied") == 1
