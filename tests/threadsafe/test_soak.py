"""Free-running threads, each checking its own results. SOAK_ROUNDS makes the run longer."""

import functools
import io
import math
import os
import random
import sys
import threading
import types

import pytest
import torch
import transformers
from torch import nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils.checkpoint import checkpoint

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


def seeded_trial(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 16), nn.Dropout(), nn.Linear(16, 16), nn.Dropout())
    for reentrant in (False, True) * 4:
        inputs = torch.randn(8, 4, requires_grad=True)
        checkpoint(model, inputs, use_reentrant=reentrant).sum().backward()
        with torch.random.fork_rng(devices=[]):
            torch.rand(4)
    return [parameter.grad for parameter in model.parameters()]


def unseeded_checkpoint():
    x = torch.ones(64, requires_grad=True)
    output = checkpoint(nn.Sequential(*[nn.Dropout(0.1)] * 8), x, use_reentrant=False)
    output.sum().backward()
    return torch.isclose(x.grad, output).all()


def derivatives(model):
    def output(weights):
        return torch.func.functional_call(model, weights, X)

    weights = {name: weight.detach() * 2 for name, weight in model.named_parameters()}
    return torch.func.jvp(output, (weights,), (weights,)), torch.func.jacfwd(model)(X)


def load(folder, dtype):
    model = transformers.LlamaForCausalLM.from_pretrained(folder, dtype=dtype)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    return [*model.parameters(), *model.buffers(), model(torch.arange(4)[None]).logits]


def against_serial_runs(model, folder):
    """Return checks that each give, bit for bit, what they give now."""
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, tie_word_embeddings=True)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    works = [
        *(functools.partial(seeded_trial, seed) for seed in (1, 2)),
        *(functools.partial(load, folder, dtype) for dtype in (torch.bfloat16, torch.float16)),
        *[functools.partial(derivatives, model)] * 2,
        unseeded_checkpoint,
    ]

    def check(work, serial):
        torch.testing.assert_close(work(), serial, rtol=0, atol=0)

    return [functools.partial(check, work, work()) for work in works]


def soak(seed, folder):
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

    def repeat(work, pause=0.002):
        while not stop.wait(pause):
            work()

    checks = against_serial_runs(model, folder)
    torch.manual_seed(1000 + seed)  # not the last trial's stream, which the trials will repeat
    sys.setswitchinterval(5e-4)
    bystanders = [
        spawn(repeat, work) for work in (call_warm, call_warm, call_in_scopes, look_and_draw)
    ]
    bystanders += [spawn(repeat, check, 0.2) for check in checks]
    for tracer in [spawn(trace, random.Random(seed * 3 + index)) for index in range(3)]:
        tracer.result()
    stop.set()
    for bystander in bystanders:
        bystander.result()
    assert len(backend.compiles) == 1
    assert len(set(drawn)) == len(drawn) > 0, "a generator was rewound"
    assert "is stalled" not in log.getvalue()


@pytest.mark.parametrize("seed", range(2))
def test_soak(seed, tmp_path):
    in_fresh_process(soak, seed, tmp_path, patience=160 * ROUNDS)
