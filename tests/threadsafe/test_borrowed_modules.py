"""A model that is exported, or called with other weights, beside other threads behaves as alone."""

import contextlib
import functools
import re
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.func import functional_call

import torch_threadsafe_compile as library
from tests.harness import PATIENCE, Gate, spawn, spawn_until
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


def total(tensors):
    return sum(tensor.sum() for tensor in tensors)


class Aliased(nn.Module):
    """It reaches its weights through containers, a helper object, hooks and other threads."""

    def __init__(self):
        super().__init__()
        self.part, self.fast = nn.Linear(4, 4), torch.compile(nn.Linear(4, 4), backend="eager")
        self.nested, self.scales = {"all": [(self.part,)]}, {self.part: 2}
        self.helper = types.SimpleNamespace(deep=[[self.part, self.fast]])
        self.pool, scales = ThreadPoolExecutor(1), {id(self.part): 3}
        self.part.register_forward_hook(lambda it, _, y: y * scales[id(it)] * it.gain + it.bias)

    def forward(self, x):
        self.part.gain, (part, fast), results = x.sum(), self.helper.deep[0], []
        (thread := threading.Thread(target=lambda: results.append(part(x)))).start()
        thread.join()
        results += [self.pool.submit(part, x).result(), fast(x)]
        results += [total(part.parameters()), total(part.state_dict(keep_vars=True).values())]
        return sum(results) * self.scales[self.part] + own_bias(self.nested["all"][0][0])


def own_bias(module):
    return module._parameters["bias"]


class Helped(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.part, self.read = nn.Linear(4, 4), read
        self.helper = types.SimpleNamespace(part=self.part)

    def forward(self, x):
        return self.part(x) * self.read(self.helper.part)


class ReadsDicts(Helped):
    def forward(self, x):
        return self.part(x) * self.helper.part._parameters["bias"]


SCALES = {}


class Keyed(nn.Linear):
    def forward(self, x):
        return super().forward(x) * SCALES.get(self, 1)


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
        Aliased(),
        # The others cannot be copied.
        torch.compile(Helped(lambda part: part.bias), backend="eager"),
        ReadsDicts(None),
        Keyed(4, 4),
    ]
    SCALES[models[-1]], log = 2, library_log()
    expected = list(map(gradients, models))
    enable_in_company()
    compiles = []
    for _ in range(2):
        for model, results in zip(models, expected, strict=True):
            # Gradients from several threads add up in any order.
            same = torch.allclose if isinstance(model, Aliased) else torch.equal
            assert all(map(same, gradients(model), results)), model
        compiles.append(len(backend.compiles))
    assert compiles[0] == compiles[1]
    assert re.findall(r"A (\w+) cannot be", log.getvalue()) == ["Helped", "ReadsDicts", "Keyed"]


@fresh
def test_a_pool_task_from_before_the_call_keeps_the_models_weights():
    library.enable(strict=True)
    inside, model = threading.Event(), nn.Linear(4, 4)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(inside.wait, PATIENCE)
        earlier = pool.submit(lambda: model.bias)
        unrelated = spawn(lambda: inside.wait(PATIENCE) and model.bias)

        def let_them_read(*_):
            inside.set()
            assert earlier.result(PATIENCE) is unrelated.result(PATIENCE) is bias

        bias = model.bias
        model.register_forward_pre_hook(let_them_read)
        functional_call(model, {"bias": torch.ones(4)}, X)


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
            self.used = [self.lazy]
            self.register_buffer("total", torch.zeros(()))
            self.register_buffer("given", torch.zeros(()))

        def forward(self, x):
            self.calls, self.total, self.given = self.calls + 1, self.total + 1, self.given + 1
            self.used.append(self.rnn)
            return self.rnn(self.lazy(x))

    enable_in_company()
    model, given = Counts(), {"given": torch.ones(()), "rnn.bias_ih_l0": torch.ones(4)}
    functional_call(model, given, X)
    assert (model.calls, model.total, model.given, given["given"]) == (1, 1, 0, 2)
    assert model.used == [model.lazy, model.rnn]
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
    cases.append((Helped(lambda part: total(part.parameters())), False))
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
