"""`mode="reduce-overhead"` in and beside threads. Each test counts the replays."""

import collections
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torch_threadsafe_compile as library
from tests.harness import PATIENCE, Gate, spawn, spawn_until

from .support import check_race, count_waiting_as_reached, fresh, library_log

pytestmark = pytest.mark.gpu
WARM_UP = 2  # calls before a graph is certain to be replayed


def count_replays():
    replays, replay = [], torch.cuda.CUDAGraph.replay
    torch.cuda.CUDAGraph.replay = lambda graph: (replays.append(graph), replay(graph))[1]
    return replays


def graphed(function, **options):
    torch._inductor.config.compile_threads = 1
    return torch.compile(function, mode="reduce-overhead", **options)


def layer(x):
    return (x @ x).tanh() + 1


def sample(size=32, grad=False):
    return torch.randn(size, size).mul(0.1).cuda().requires_grad_(grad)


def check_gradient(x):
    (expected,) = torch.autograd.grad(layer(x).sum(), x)
    torch.testing.assert_close(x.grad, expected, atol=1e-4, rtol=1e-3)
    x.grad = None


@fresh
def test_interleaved_training_steps():
    """Two threads share one function, and each runs a whole step inside the other's."""
    library.enable(strict=True)
    compiled, replays = graphed(layer), count_replays()
    threads, steps = [ThreadPoolExecutor(1), ThreadPoolExecutor(1)], 6
    for _ in range(steps):
        inputs = [sample(grad=True), sample(grad=True)]
        outputs = [t.submit(compiled, x).result() for t, x in zip(threads, inputs, strict=True)]
        for thread, x, output in zip(threads, inputs, outputs, strict=True):
            assert torch.allclose(output, layer(x), atol=1e-4), "stale output"
            thread.submit(output.sum().backward).result()
            check_gradient(x)
    per_graph = collections.Counter(replays)
    assert len(per_graph) == 4, "no forward and backward graph for each thread"
    assert min(per_graph.values()) >= steps - WARM_UP


def steps_beside_live_outputs():
    compiled, replays, x = graphed(layer), count_replays(), sample()

    def steps():
        for _ in range(5):
            torch.compiler.cudagraph_mark_step_begin()
            output = compiled(x)
        return output

    mine = steps()
    theirs = spawn(steps).result(PATIENCE)
    x, before = sample(), x
    spawn(steps).result(PATIENCE)
    for output in (mine, theirs):
        torch.testing.assert_close(output, layer(before))
    assert len(replays) >= 3 * (5 - WARM_UP)


def test_steps_beside_live_outputs():
    check_race(steps_beside_live_outputs, "cuda_graph_trees", "overwritten|AssertionError")


@fresh
def test_a_thread_for_each_request_gets_to_replay():
    library.enable(strict=True)
    compiled, replays = graphed(layer), count_replays()

    def request():
        x = sample()
        results.append(torch.allclose(compiled(x), layer(x), atol=1e-4))

    results = []
    for _ in range(12):
        thread = threading.Thread(target=request)
        thread.start()
        thread.join()
    assert results == [True] * 12
    assert len(replays) >= 12 - WARM_UP
    assert len(set(replays)) == 1


def capture_beside(work):
    """Start `work` between the beginning of a capture and its end."""
    compiled, replays, x = graphed(layer), count_replays(), sample()
    capturing, done = Gate(), Gate()
    end = torch.cuda.CUDAGraph.capture_end

    def park_then_end(graph):
        if armed:
            capturing.park()
        end(graph)

    def steps():
        compiled(x)
        armed.append(True)
        return [compiled(x).clone() for _ in range(5)]

    armed, torch.cuda.CUDAGraph.capture_end = [], park_then_end
    recorder = spawn_until(capturing, steps)
    assert not recorder.done(), recorder.result()
    count_waiting_as_reached(done)
    bystander = spawn_until(done, work)
    capturing.open()
    result = bystander.result(PATIENCE)
    for output in recorder.result(PATIENCE):
        torch.testing.assert_close(output, layer(x))
    assert len(replays) >= 5 - WARM_UP
    return result


def synchronize_beside_a_capture():
    capture_beside(torch.cuda.synchronize)


def test_synchronize_beside_a_capture():
    check_race(synchronize_beside_a_capture, "cuda_capture", "stream is capturing")


def draws_beside_a_capture():
    torch.cuda.manual_seed(1)
    expected = [torch.rand(8, device="cuda") for _ in range(2)]
    torch.cuda.manual_seed(1)
    drawn = [capture_beside(lambda: torch.rand(8, device="cuda")), torch.rand(8, device="cuda")]
    torch.testing.assert_close(drawn, expected, atol=0, rtol=0)


def test_draws_beside_a_capture():
    check_race(draws_beside_a_capture, "cuda_graph_generator", "Offset increment outside graph")


def workspace_of_a_thread_beside_a_recording():
    """No event can hold a thread between fetching its workspace and the launch, so this looks."""

    def blocks_in_use():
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
        assert workspace <= blocks_in_use(), "the workspace was freed"
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.testing.assert_close(compiled(x), bias + x @ (x @ x), atol=1e-4, rtol=1e-3)
    assert len(replays) >= 5 - WARM_UP


def test_workspace_of_a_thread_beside_a_recording():
    check_race(workspace_of_a_thread_beside_a_recording, "cublas_workspaces", "was freed")


def allocations_beside_a_warm_up():
    """Another thread allocates once a backward pass has freed its input on the side stream."""
    from torch._inductor.cudagraph_trees import CUDAWarmupNode

    x, inputs, taken = sample(grad=True), set(), set()
    loss, bystander = graphed(layer)(x).sum(), ThreadPoolExecutor(1)
    run, leave_pool = CUDAWarmupNode.run, torch._C._cuda_endAllocateToPool

    def note_inputs(node, tensors):
        inputs.update(tensor.data_ptr() for tensor in tensors)
        return run(node, tensors)

    def allocate():
        taken.update(tensor.data_ptr() for tensor in [torch.empty_like(x) for _ in range(512)])

    def allocate_then_leave(*args):
        bystander.submit(allocate).result()
        leave_pool(*args)

    bystander.submit(int).result()
    CUDAWarmupNode.run, torch._C._cuda_endAllocateToPool = note_inputs, allocate_then_leave
    loss.backward()
    assert inputs and taken
    assert not inputs & taken, "an input's memory was given away"
    check_gradient(x)


def test_allocations_beside_a_warm_up():
    check_race(allocations_beside_a_warm_up, "cuda_graph_inputs", "given away")


@fresh
def test_a_first_inductor_compile_beside_a_capture():
    library.enable(strict=True)
    x = sample(64)
    result = capture_beside(lambda: torch.compile(lambda x: (x @ x).sum(0).exp())(x))
    torch.testing.assert_close(result, (x @ x).sum(0).exp())


def masks_of_a_dropout_graph():
    compiled, replays = graphed(lambda x: torch.dropout(x * 2, 0.5, True)), count_replays()
    x, masks = torch.ones(256, device="cuda", requires_grad=True), set()
    for _ in range(6):
        output = compiled(x)
        masks.add(tuple(output.tolist()))
        expected = output.detach().clone()
        output.sum().backward()
        assert torch.equal(x.grad, expected)
        x.grad = None
    assert len(masks) == 6
    return replays


@fresh
def test_a_graph_that_draws_is_captured_in_a_single_thread():
    library.enable(strict=True)
    log = library_log()
    assert len(masks_of_a_dropout_graph()) >= 2 * (6 - WARM_UP)
    assert not log.getvalue()


@fresh
def test_a_graph_that_draws_beside_threads_is_captured_or_says_so_once():
    library.enable(strict=True)
    log = library_log()
    replays = spawn(masks_of_a_dropout_graph).result(PATIENCE)
    if library.status()["cuda_graph_generator"]["state"] == "applied":
        assert (len(replays), log.getvalue().count("without a CUDA graph")) == (0, 1)
    else:
        assert len(replays) >= 2 * (6 - WARM_UP)


@fresh
def test_graphs_outlive_disable():
    compiled, x = graphed(layer), sample()
    with ThreadPoolExecutor(1) as worker:
        step = functools.partial(worker.submit, lambda: compiled(x).clone())
        with library.enabled(strict=True):
            replays = count_replays()
            for _ in range(4):
                step().result()
        x = sample()
        torch.testing.assert_close(step().result(), layer(x))
    assert len(replays) >= 4 - WARM_UP


@fresh
def test_free_running_threads_train_with_graphs_beside_busy_ones():
    library.enable(strict=True)
    compiled, replays, stop = graphed(layer, dynamic=True), count_replays(), threading.Event()
    sizes, steps = range(32, 62), 8

    def train():
        for size in sizes:
            for _ in range(steps):
                x = sample(size, grad=True)
                output = compiled(x)
                torch.testing.assert_close(output, layer(x), atol=1e-4, rtol=1e-3)
                output.sum().backward()
                check_gradient(x)

    def keep_busy(action):
        while not stop.wait(0.0005):
            action()

    actions = [
        torch.cuda.synchronize,
        torch.cuda.empty_cache,
        lambda: torch.rand(99, device="cuda").sum().item(),
        lambda: layer(sample(48, grad=True)).sum().backward(),
    ]
    bystanders = [spawn(keep_busy, action) for action in actions]
    for trainer in [spawn(train) for _ in range(3)]:
        trainer.result(PATIENCE)
    stop.set()
    for bystander in bystanders:
        bystander.result(PATIENCE)
    assert len(replays) >= 3 * 2 * len(sizes) * (steps - WARM_UP)
