"""What a compile saves and restores."""

import random
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..interleaving import PATIENCE, spawn
from . import race
from .support import ON_A_GPU, Pause, X, compile_cold, while_parked

_REWOUND = "drew the same random numbers twice"


def draw_torch() -> list[float]:
    return torch.rand(4).tolist()


def _draw_cuda() -> list[float]:
    return torch.rand(4, device="cuda").tolist()


def _compile_without_dynamo(pause: Pause) -> Any:
    from torch._functorch.aot_autograd import aot_function
    from torch._functorch.compilers import nop

    def function(x: Tensor) -> Tensor:
        pause()
        return x + 1

    return aot_function(function, nop)(X)


def _check_draws_go_on(parked_work: Callable[[Pause], object], draw: Callable[[], object]) -> None:
    def seed() -> None:
        random.seed(0)
        torch.manual_seed(0)

    seed()
    expected = [draw(), draw()]
    seed()
    assert [while_parked(parked_work, draw), draw()] == expected, _REWOUND
    seed()
    torch._dynamo.reset()
    drawn: list[object] = []

    def draw_once_in_a_worker() -> None:
        if not drawn:
            drawn.append(spawn(draw).result(PATIENCE))

    parked_work(draw_once_in_a_worker)
    assert [*drawn, draw()] == expected, _REWOUND


@race("compile_restores", _REWOUND)
def torch_draws_beside_dynamo() -> None:
    _check_draws_go_on(compile_cold, draw_torch)


@race("compile_restores", _REWOUND, **ON_A_GPU)
def cuda_draws_beside_dynamo() -> None:
    _check_draws_go_on(compile_cold, _draw_cuda)


@race("backend_restores", _REWOUND)
def torch_draws_beside_aot_autograd() -> None:
    _check_draws_go_on(_compile_without_dynamo, draw_torch)


@race("backend_restores", _REWOUND, **ON_A_GPU)
def cuda_draws_beside_aot_autograd() -> None:
    _check_draws_go_on(_compile_without_dynamo, _draw_cuda)


@race("python_random", _REWOUND)
def python_draws_beside_dynamo() -> None:
    _check_draws_go_on(compile_cold, random.random)


@race("thread_starts", _REWOUND)
def draws_of_a_short_lived_thread() -> None:
    drawn = []

    def draw_in_a_worker() -> None:
        worker = threading.Thread(target=lambda: drawn.append((draw_torch(), random.random())))
        worker.start()
        worker.join()

    compile_cold(draw_in_a_worker)
    assert draw_torch() != drawn[0][0] and random.random() != drawn[0][1], _REWOUND


@race("compile_restores", "the default dtype was undone")
def settings_changed_beside_a_compile() -> None:
    def change() -> None:
        torch.set_default_dtype(torch.float64)
        torch.use_deterministic_algorithms(True)
        torch.backends.cuda.matmul.fp32_precision = "tf32"

    while_parked(compile_cold, change)
    assert torch.get_default_dtype() == torch.float64, "the default dtype was undone"
    assert torch.are_deterministic_algorithms_enabled()
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"


@race("cuda_rng_functions", "does nothing")
def set_rng_state_beside_aot_autograd() -> None:
    real = torch.cuda.set_rng_state
    seen = while_parked(_compile_without_dynamo, lambda: torch.cuda.set_rng_state)
    assert seen is real, "torch.cuda.set_rng_state does nothing"


@race("cuda_rng_functions", "wrong gradient", **ON_A_GPU)
def checkpoint_beside_aot_autograd() -> None:
    from torch.utils.checkpoint import checkpoint

    def step() -> bool:
        x: Any = torch.ones(256, device="cuda", requires_grad=True)
        output = checkpoint(torch.dropout, x, 0.5, True, use_reentrant=False)
        output.sum().backward()
        return torch.equal(x.grad, output)

    assert step()
    assert while_parked(_compile_without_dynamo, step), "wrong gradient"
