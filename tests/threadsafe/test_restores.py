"""What a compile saves and restores."""

import random
import threading

import pytest
import torch
from functorch.compile import aot_function, nop
from torch._dynamo.comptime import comptime
from torch.utils.checkpoint import checkpoint

import torch_threadsafe_compile as library
from tests.harness import Gate, in_fresh_process, spawn, spawn_until
from torch_threadsafe_compile._mechanisms import threads

from .support import X, backend_calling, check_race, compile_cold, fresh, while_parked

PAUSES = []


def draw_torch():
    return torch.rand(4).tolist()


def draw_cuda():
    return torch.rand(4, device="cuda").tolist()


def compile_without_dynamo(pause):
    return aot_function(lambda x: (pause(), x + 1)[1], nop)(X)


def check_stream_goes_on(parked_work, draw):
    def seed():
        random.seed(0)
        torch.manual_seed(0)

    seed()
    expected = [draw(), draw()]
    seed()
    assert [while_parked(parked_work, draw), draw()] == expected, "the generator was rewound"


def torch_draws_beside_dynamo():
    check_stream_goes_on(compile_cold, draw_torch)


def cuda_draws_beside_dynamo():
    check_stream_goes_on(compile_cold, draw_cuda)


def torch_draws_beside_aot_autograd():
    check_stream_goes_on(compile_without_dynamo, draw_torch)


def cuda_draws_beside_aot_autograd():
    check_stream_goes_on(compile_without_dynamo, draw_cuda)


def python_draws_beside_dynamo():
    check_stream_goes_on(compile_cold, random.random)


def draws_of_a_thread_that_comes_and_goes():
    drawn, worker = [], threading.Thread(target=lambda: drawn.append(draw_torch()))
    compile_cold(lambda: (worker.start(), worker.join()))
    assert draw_torch() != drawn[0], "the generator was rewound"


@pytest.mark.parametrize(
    ("race", "patch"),
    [
        (torch_draws_beside_dynamo, "compile_restores"),
        pytest.param(cuda_draws_beside_dynamo, "compile_restores", marks=pytest.mark.gpu),
        (torch_draws_beside_aot_autograd, "backend_restores"),
        pytest.param(cuda_draws_beside_aot_autograd, "backend_restores", marks=pytest.mark.gpu),
        (python_draws_beside_dynamo, "python_random"),
        (draws_of_a_thread_that_comes_and_goes, "thread_starts"),
    ],
)
def test_draws_are_not_rewound(race, patch):
    check_race(race, patch, "the generator was rewound")


def settings_changed_beside_a_compile():
    def change():
        torch.set_default_dtype(torch.float64)
        torch.use_deterministic_algorithms(True)
        torch.backends.cuda.matmul.fp32_precision = "tf32"

    while_parked(compile_cold, change)
    assert torch.get_default_dtype() == torch.float64, "a setting was undone"
    assert torch.are_deterministic_algorithms_enabled()
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"


def test_settings_changed_beside_a_compile():
    check_race(settings_changed_beside_a_compile, "compile_restores", "a setting was undone")


def cuda_state_functions_beside_aot_autograd():
    real = torch.cuda.set_rng_state
    seen = while_parked(compile_without_dynamo, lambda: torch.cuda.set_rng_state)
    assert seen is real, "set_rng_state is a stub"


def test_cuda_state_functions_beside_aot_autograd():
    check_race(cuda_state_functions_beside_aot_autograd, "cuda_rng_functions", "is a stub")


def checkpointed_dropout_beside_aot_autograd():
    def step():
        x = torch.ones(256, device="cuda", requires_grad=True)
        output = checkpoint(torch.dropout, x, 0.5, True, use_reentrant=False)
        output.sum().backward()
        return torch.equal(x.grad, output)

    assert step()
    assert while_parked(compile_without_dynamo, step), "wrong gradient"


@pytest.mark.gpu
def test_checkpointed_dropout_beside_aot_autograd():
    check_race(checkpointed_dropout_beside_aot_autograd, "cuda_rng_functions", "wrong gradient")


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
