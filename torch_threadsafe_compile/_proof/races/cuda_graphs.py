"""`mode="reduce-overhead"` in and beside threads. Replays are counted, to show that graphs ran."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..interleaving import PATIENCE, Gate, spawn, spawn_parked, spawn_until
from . import race
from .support import ON_A_GPU, X, count_waiting_as_reached

T = TypeVar("T")

WARM_UP = 2  # calls before a graph is certain to be replayed


def _before_each_call(owner: object, name: str, action: Callable[..., object]) -> None:
    function = getattr(owner, name)

    def act_first(*args: Any) -> Any:
        action(*args)
        return function(*args)

    setattr(owner, name, act_first)


def count_replays() -> list[torch.cuda.CUDAGraph]:
    replays: list[torch.cuda.CUDAGraph] = []
    _before_each_call(torch.cuda.CUDAGraph, "replay", replays.append)
    return replays


def graphed(function: Callable[[Tensor], Tensor], **options: Any) -> Any:
    from torch._inductor import config

    config.compile_threads = 1
    return torch.compile(function, mode="reduce-overhead", **options)


def layer(x: Tensor) -> Tensor:
    return (x @ x).tanh() + 1


def sample(size: int = 32, grad: bool = False) -> Tensor:
    return torch.randn(size, size).mul(0.1).cuda().requires_grad_(grad)


def check_gradient(x: Tensor) -> None:
    (expected,) = torch.autograd.grad(layer(x).sum(), x)
    torch.testing.assert_close(x.grad, expected, atol=1e-4, rtol=1e-3)
    x.grad = None


def capture_beside(work: Callable[[], T]) -> T:
    """Start `work` between the beginning of a capture and its end."""
    compiled, replays, x = graphed(layer), count_replays(), sample()
    capturing, done = Gate(), Gate()

    def steps() -> list[Tensor]:
        compiled(x)
        _before_each_call(torch.cuda.CUDAGraph, "capture_end", lambda _graph: capturing.park())
        return [compiled(x).clone() for _ in range(5)]

    recorder = spawn_parked(capturing, steps)
    count_waiting_as_reached(done)
    bystander = spawn_until(done, work)
    capturing.open()
    result = bystander.result(PATIENCE)
    for output in recorder.result(PATIENCE):
        torch.testing.assert_close(output, layer(x))
    assert len(replays) >= 5 - WARM_UP
    return result


@race("cuda_graph_trees", "ended the step")
def graph_step_beside_another_thread() -> None:
    """The part of CUDA graph trees that runs without a GPU."""
    from torch._inductor import cudagraph_trees as trees

    compiled, step = torch.compile(lambda x: x + 1, backend="eager"), trees.CUDAGraphTreeManager
    mine, before = trees.get_container(0), step.get_curr_generation()
    spawn(compiled, X).result(PATIENCE)
    spawn(torch.compiler.cudagraph_mark_step_begin).result(PATIENCE)
    assert step.get_curr_generation() == before, "another thread ended the step"
    compiled(X)
    assert step.get_curr_generation() > before
    assert spawn(trees.get_container, 0).result(PATIENCE) is not mine


@race("cuda_graph_trees", "overwritten|AssertionError", **ON_A_GPU)
def graph_steps_beside_live_outputs() -> None:
    compiled, replays = graphed(layer), count_replays()

    def steps(x: Tensor) -> Any:
        for _ in range(5):
            torch.compiler.cudagraph_mark_step_begin()
            output = compiled(x)
        return output

    x = sample()
    mine, theirs = steps(x), spawn(steps, x).result(PATIENCE)
    spawn(steps, sample()).result(PATIENCE)
    for output in (mine, theirs):
        torch.testing.assert_close(output, layer(x))
    assert len(replays) >= 3 * (5 - WARM_UP)


@race("cuda_capture", "stream is capturing", **ON_A_GPU)
def synchronize_beside_a_capture() -> None:
    capture_beside(torch.cuda.synchronize)


@race("cuda_graph_generator", "Offset increment outside graph", **ON_A_GPU)
def draws_beside_a_capture() -> None:
    torch.cuda.manual_seed(1)
    expected = [torch.rand(8, device="cuda") for _ in range(2)]
    torch.cuda.manual_seed(1)
    drawn = [capture_beside(lambda: torch.rand(8, device="cuda")), torch.rand(8, device="cuda")]
    torch.testing.assert_close(drawn, expected, atol=0, rtol=0)


@race("cublas_workspaces", "was freed", **ON_A_GPU)
def workspace_beside_a_recording() -> None:
    """No event can hold a thread between fetching its workspace and the launch, so this looks."""

    def blocks_in_use() -> set[int]:
        segments = torch.cuda.memory_snapshot()
        blocks = (block for segment in segments for block in segment["blocks"])
        return {block["address"] for block in blocks if block["state"] == "active_allocated"}

    x, bias, replays = sample(), sample()[0], count_replays()
    compiled, before = graphed(lambda x: torch.addmm(bias, x, x @ x)), blocks_in_use()
    with ThreadPoolExecutor(1) as bystander:
        bystander.submit(torch.cuda.current_blas_handle).result()
        workspace = blocks_in_use() - before
        with torch._inductor.config.patch({"triton.slow_path_cudagraph_asserts": True}):
            for _ in range(4):
                compiled(x)
        assert workspace <= blocks_in_use(), "another thread's cuBLAS workspace was freed"
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.testing.assert_close(compiled(x), bias + x @ (x @ x), atol=1e-4, rtol=1e-3)
    assert len(replays) >= 5 - WARM_UP


@race("cuda_graph_inputs", "given away", **ON_A_GPU)
def allocations_beside_a_warm_up() -> None:
    """Another thread allocates once a backward pass has freed its input on the side stream."""
    from torch._inductor.cudagraph_trees import CUDAWarmupNode

    x, inputs, taken = sample(grad=True), set[int](), set[int]()
    loss, bystander = graphed(layer)(x).sum(), ThreadPoolExecutor(1)

    def note_inputs(_node: object, tensors: list[Tensor]) -> None:
        inputs.update(tensor.data_ptr() for tensor in tensors)

    def allocate() -> None:
        taken.update(tensor.data_ptr() for tensor in [torch.empty_like(x) for _ in range(512)])

    bystander.submit(int).result()
    _before_each_call(CUDAWarmupNode, "run", note_inputs)
    _before_each_call(
        torch._C, "_cuda_endAllocateToPool", lambda *_: bystander.submit(allocate).result()
    )
    loss.backward()
    assert inputs and taken
    assert not inputs & taken, "an input's memory was given away"
    check_gradient(x)
