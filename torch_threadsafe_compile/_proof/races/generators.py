"""Seeds, checkpoints and `fork_rng` in threads that overlap."""

import functools
import queue
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..._patches import generators
from ..interleaving import PATIENCE, Gate, spawn, spawn_parked, spawn_until
from . import race
from .support import (
    ON_A_GPU,
    Pause,
    count_waiting_as_reached,
    first_in_first_out,
    no_pause,
    while_parked,
)

_OTHER_NUMBERS = "got other numbers than alone"
_WRONG_GRADIENT = "wrong gradient"
_LOST_SEED = "a task's seed did not outlast it"
_REWOUND = "drew the same random numbers twice"


def _draws(device: str) -> list[Callable[[], Tensor]]:
    ones = functools.partial(torch.ones, 64, device=device)
    return [
        lambda: nn.Linear(4, 4, device=device).weight,
        lambda: functional.dropout(ones()),
        lambda: torch.multinomial(ones(), 8),
        lambda: torch.randperm(64, device=device),
        lambda: torch.poisson(ones()),
        lambda: torch.empty(8, device=device).normal_(),
    ]


def _check_seeded_trials(draws: list[Callable[[], Tensor]]) -> None:
    def trial(seed: int, pause: Pause) -> list[Any]:
        torch.manual_seed(seed)
        pause()
        return [draw().tolist() for draw in draws]

    overlapping = first_in_first_out(functools.partial(trial, 1), functools.partial(trial, 2))
    assert overlapping == (trial(1, no_pause), trial(2, no_pause)), _OTHER_NUMBERS


@race("generators", _OTHER_NUMBERS)
def seeded_trials() -> None:
    _check_seeded_trials(_draws("cpu"))


@race("generators", _OTHER_NUMBERS, **ON_A_GPU)
def trials_seeded_before_cuda_starts() -> None:
    _check_seeded_trials(_draws("cuda"))


@race("generators", _OTHER_NUMBERS, **ON_A_GPU)
def seeded_attention_and_graphs() -> None:
    from torch.nn.attention import SDPBackend, sdpa_kernel

    query = torch.ones(1, 2, 64, 64, device="cuda", dtype=torch.bfloat16)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = torch.rand(8, device="cuda")
    compiled = torch.compile(lambda x: functional.dropout(x) + torch.rand_like(x))
    compiled(query)

    def attend(backend: SDPBackend) -> Tensor:
        with sdpa_kernel(backend):
            return functional.scaled_dot_product_attention(query, query, query, dropout_p=0.5)

    def replay() -> Tensor:
        graph.replay()
        return replayed

    backends = (
        SDPBackend.FLASH_ATTENTION,
        SDPBackend.EFFICIENT_ATTENTION,
        SDPBackend.CUDNN_ATTENTION,
    )
    draws: list[Callable[[], Tensor]] = [functools.partial(attend, it) for it in backends]
    for draw in [*draws, replay]:
        _check_seeded_trials([draw])  # as the first, it finds the other trial's stream
    _check_seeded_trials([lambda: compiled(query)])


def _check_fork(device: str) -> None:
    def draw() -> list[float]:
        return torch.rand(4, device=device).tolist()

    def forked(pause: Pause) -> None:
        with torch.random.fork_rng(devices=[0] if device == "cuda" else []):
            draw()
            pause()

    torch.manual_seed(0)
    expected = [draw(), draw()]
    torch.manual_seed(0)
    assert [while_parked(forked, draw), draw()] == expected, _REWOUND


@race("generators", _REWOUND)
def draws_beside_fork_rng() -> None:
    _check_fork("cpu")


@race("generators", _REWOUND, **ON_A_GPU)
def cuda_draws_beside_fork_rng() -> None:
    _check_fork("cuda")


class Bystander:
    """A thread that draws whenever it is called."""

    def __init__(self, device: str) -> None:
        self.drawn: list[float] = []
        self._requests, self._answers = queue.Queue[int](), queue.Queue[float]()
        spawn(self._serve, device)

    def _serve(self, device: str) -> None:
        while count := self._requests.get():
            drawn = [torch.rand((), device=device, dtype=torch.float64) for _ in range(count)]
            self._answers.put(drawn[0].item())

    def __call__(self, count: int) -> None:
        self._requests.put(count)
        self.drawn.append(self._answers.get(timeout=PATIENCE))


def _is_gradient_right(dropout: Callable[[Tensor], Tensor], device: str) -> bool:
    x: Any = torch.ones(256, device=device, requires_grad=True)
    output: Any = dropout(x)
    output.sum().backward()
    return torch.equal(x.grad, output)


def _check_checkpoint(device: str) -> None:
    from torch.utils.checkpoint import checkpoint

    draw_elsewhere = Bystander(device)

    def segment(x: Tensor) -> Tensor:
        for is_interrupted in (True, False, True):
            if is_interrupted:
                draw_elsewhere(1 + len(draw_elsewhere.drawn))  # never as many as the last time
            x = functional.dropout(x, 0.5)
        return x

    def step(is_seeded: bool, reentrant: bool) -> bool:
        if is_seeded:
            torch.manual_seed(1 + reentrant)
        return _is_gradient_right(lambda x: checkpoint(segment, x, use_reentrant=reentrant), device)

    for reentrant in (False, True):
        assert step(False, reentrant), _WRONG_GRADIENT
        for is_seeded in (False, True):
            assert spawn(step, is_seeded, reentrant).result(PATIENCE), _WRONG_GRADIENT
    assert len(set(draw_elsewhere.drawn)) == len(draw_elsewhere.drawn), _REWOUND


@race("generators", _WRONG_GRADIENT)
def checkpoint_beside_draws() -> None:
    _check_checkpoint("cpu")


@race("generators", _WRONG_GRADIENT, **ON_A_GPU)
def cuda_checkpoint_beside_draws() -> None:
    _check_checkpoint("cuda")


def _compiled_checkpoint(segment: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    from torch.utils.checkpoint import checkpoint

    return torch.compile(lambda x: checkpoint(segment, x, use_reentrant=False), backend="aot_eager")


@race("compiled_checkpoints", _WRONG_GRADIENT, slow=True)
def compiled_checkpoint_beside_draws() -> None:
    compiled = _compiled_checkpoint(lambda x: functional.dropout(x, 0.5))
    assert _is_gradient_right(compiled, "cpu")
    set_state = torch.set_rng_state

    def draw_unless_it_must_wait() -> None:
        generator = generators._generators.get(generators._CPU)
        lock = generator.lock if generator else threading.RLock()
        if lock.acquire(blocking=False):
            torch.rand(4)
            lock.release()

    def set_and_let_another_draw(new_state: Tensor) -> None:
        set_state(new_state)
        spawn(draw_unless_it_must_wait).result(PATIENCE)

    torch.set_rng_state = set_and_let_another_draw
    assert _is_gradient_right(compiled, "cpu"), _WRONG_GRADIENT


@race("compiled_checkpoints", _WRONG_GRADIENT, **ON_A_GPU)
def one_compiled_checkpoint_in_two_threads() -> None:
    here = threading.local()

    @torch.library.custom_op("race::pause", mutates_args=())
    def paused(x: Tensor) -> Tensor:
        vars(here).pop("pause", no_pause)()
        return x.clone()

    paused.register_fake(torch.empty_like)
    paused.register_autograd(lambda _context, gradient: gradient)
    compiled = _compiled_checkpoint(lambda x: functional.dropout(paused(x), 0.5))
    assert _is_gradient_right(compiled, "cuda")

    def step(pause: Pause) -> bool:
        here.pause = pause
        return _is_gradient_right(compiled, "cuda")

    first_gate, second_gate = Gate(), Gate()
    first = spawn_parked(first_gate, step, first_gate.park)
    count_waiting_as_reached(second_gate)
    second = spawn_until(second_gate, step, no_pause)
    first_gate.open()
    assert first.result(PATIENCE) and second.result(PATIENCE), _WRONG_GRADIENT


def _check_pool(run: Callable[..., Any]) -> None:
    """A task's seed outlasts it, and a task continues the stream of its submitter."""
    run(torch.manual_seed, 1)
    drawn = torch.rand(4)
    assert torch.equal(drawn, torch.rand(4, generator=torch.Generator().manual_seed(1))), _LOST_SEED
    _check_seeded_trials([lambda: run(torch.rand, 4)])


@race("executor_tasks", _LOST_SEED, masked_by=_OTHER_NUMBERS)
def seeds_and_an_executor() -> None:
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(1)
    _check_pool(lambda *call: pool.submit(*call).result(PATIENCE))


@race("thread_pool_tasks", _LOST_SEED, masked_by=_OTHER_NUMBERS)
def seeds_and_a_thread_pool() -> None:
    from multiprocessing.pool import ThreadPool

    pool = ThreadPool(1)
    _check_pool(lambda function, *args: pool.apply(function, args))
