"""`mode="reduce-overhead"` in and beside threads. Each test counts the replays."""

import collections
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torch_threadsafe_compile as library
from tests.harness import PATIENCE, spawn
from torch_threadsafe_compile._proof.races.cuda_graphs import (
    WARM_UP,
    capture_beside,
    check_gradient,
    count_replays,
    graphed,
    layer,
    sample,
)

from .support import fresh, library_log

pytestmark = pytest.mark.gpu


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
