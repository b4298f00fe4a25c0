"""Free-running threads, each checking its own results. SOAK_ROUNDS makes the run longer."""

import io
import math
import os
import random
import sys
import threading
import types

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

import torch_threadsafe_compile as library
from tests.harness import in_fresh_process, spawn
from torch_threadsafe_compile._proof.races.support import Counting, Pausing, X

from .support import library_log

ROUNDS = int(os.environ.get("SOAK_ROUNDS", "3"))


def never_compiled(function):
    return types.FunctionType(function.__code__.replace(), globals())


def train_compiled(backend):
    weight = torch.ones(4, 4, requires_grad=True)
    output = torch.compile(never_compiled(lambda x, w: x @ w), backend=backend)(X, weight)
    assert "CompiledFunction" in output.grad_fn.name()
    output.sum().backward()
    torch.testing.assert_close(weight.grad, X.sum(0)[:, None].expand(4, 4))


def check_tracer(trace):
    model = Pausing()
    torch.testing.assert_close(trace(model)(X), model(X))


def export_save_and_load(model):
    torch.export.save(torch.export.export(model, (X,)).run_decompositions({}), file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue())).module()


def compile_with_a_break():
    def function(x):
        x = x + 1
        torch._dynamo.graph_break()
        return x * 2

    backend = Counting()
    assert torch.equal(torch.compile(never_compiled(function), backend=backend)(X), (X + 1) * 2)
    assert len(backend.runs) == 2


TRACING = [
    lambda: train_compiled("aot_eager"),
    lambda: train_compiled("inductor"),
    lambda: check_tracer(torch.fx.symbolic_trace),
    lambda: check_tracer(lambda model: make_fx(model)(X)),
    lambda: check_tracer(export_save_and_load),
    compile_with_a_break,
]


def soak(seed):
    library.enable(strict=True)
    torch.set_num_threads(1)
    torch._inductor.config.compile_threads = 1
    torch._dynamo.config.recompile_limit = 99
    log, backend, model = library_log(), Counting(), nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    warm = torch.compile(lambda x: model(x) * math.sqrt(4), backend=backend, fullgraph=True)
    expected, stop, drawn = model(X) * 2, threading.Event(), []

    def trace(order):
        for work in order.sample(TRACING * ROUNDS, k=len(TRACING) * ROUNDS):
            work()

    def call_warm():
        assert torch.equal(warm(X), expected)
        assert backend.runs.count(threading.get_ident()) == 1
        backend.runs.remove(threading.get_ident())

    def call_in_scopes():
        with (
            torch.compiler.set_stance("force_eager"),
            torch._dynamo.config.patch(recompile_limit=1),
        ):
            assert torch.equal(warm(X), expected)
            assert threading.get_ident() not in backend.runs

    def look_and_draw():
        assert not (
            torch.compiler.is_compiling() or is_in_torch_dispatch_mode() or get_proxy_mode()
        )
        assert torch._dynamo.config.recompile_limit == 99
        drawn.extend([random.random(), torch.rand((), dtype=torch.float64).item()])

    def repeat(work):
        while not stop.wait(0.002):
            work()

    sys.setswitchinterval(5e-4)
    bystanders = [
        spawn(repeat, work) for work in (call_warm, call_warm, call_in_scopes, look_and_draw)
    ]
    for tracer in [spawn(trace, random.Random(seed * 3 + index)) for index in range(3)]:
        tracer.result()
    stop.set()
    for bystander in bystanders:
        bystander.result()
    assert len(backend.compiles) == 1
    assert len(set(drawn)) == len(drawn) > 0, "a generator was rewound"
    assert "getting nowhere" not in log.getvalue()


@pytest.mark.parametrize("seed", range(2))
def test_soak(seed):
    in_fresh_process(soak, seed, patience=160 * ROUNDS)
