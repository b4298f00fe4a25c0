"""Dynamo's cache, and what its frames share."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..interleaving import PATIENCE, Gate, spawn, spawn_parked
from . import Requirement, race
from .support import (
    Counting,
    Pause,
    X,
    backend_calling,
    compile_cold,
    first_in_first_out,
    no_pause,
    on_waiting,
    torch_has,
    while_parked,
)


def call_together(function: Callable[..., Any], gate: Gate, inputs: Sequence[Tensor]) -> list[Any]:
    """Each call misses the cache before the first, whose backend parks at `gate`, has compiled."""
    arrived = threading.Semaphore(0)
    futures = [spawn_parked(gate, function, inputs[0])]
    on_waiting(arrived.release)
    for x in inputs[1:]:
        futures.append(spawn(function, x))
        assert arrived.acquire(timeout=PATIENCE)
    gate.open()
    return [future.result(PATIENCE) for future in futures]


@race("first_call", "compiled it more than once|crashed")
def the_same_first_call() -> None:
    gate, threads = Gate(), 12
    backend = Counting(on_compile=gate.park)
    compiled = torch.compile(lambda x: x + 1, backend=backend, dynamic=False)
    for result in call_together(compiled, gate, [X] * threads):
        assert torch.equal(result, X + 1)
    assert len(backend.compiles) == 1, f"{threads} threads compiled it more than once"
    assert len(backend.runs) == threads, "ran eagerly"
    compiled(X[0])
    assert len(backend.compiles) == 2, "the recompile limit is used up"


@race("compile_metrics", "already been set in the current context")
def first_backward_beside_another() -> None:
    def differentiate(pause: Pause) -> Tensor:
        from torch._dynamo.backends.common import aot_autograd

        backend = aot_autograd(
            fw_compiler=backend_calling(no_pause), bw_compiler=backend_calling(pause)
        )
        x = X.clone().requires_grad_()
        return torch.autograd.grad(torch.compile(lambda x: x.sin().sum(), backend=backend)(x), x)[0]

    for gradient in first_in_first_out(differentiate, differentiate):
        assert torch.equal(gradient, X.cos())


def with_a_break(x: Tensor) -> Tensor:
    x = x + 1
    torch._dynamo.graph_break()
    return x * 2


def graphs_run_for_a_break() -> int:
    backend = Counting()
    assert torch.equal(torch.compile(with_a_break, backend=backend)(X), (X + 1) * 2)
    return len(backend.runs)


def fullgraph_call(pause: Pause) -> Any:
    return torch.compile(lambda x: x + 1, backend=Counting(on_run=pause), fullgraph=True)(X)


@race("fullgraph", "ran eagerly")
def graph_break_beside_fullgraph_calls() -> None:
    assert while_parked(fullgraph_call, graphs_run_for_a_break) == 2, "ran eagerly"
    for result in first_in_first_out(fullgraph_call, fullgraph_call):
        assert torch.equal(result, X + 1)
    assert graphs_run_for_a_break() == 2


@race("graph_inputs", "Index not registered", needs=torch_has("_dynamo", "graph_bytecode_inputs"))
def graph_inputs_beside_a_compile() -> None:
    """These two calls are what a compiled frame, and then its graph, make for a stream."""
    from torch._dynamo import graph_bytecode_inputs

    stream = torch.Stream(device="cpu")
    graph_bytecode_inputs.store_user_object_weakrefs(stream)
    spawn(compile_cold).result(PATIENCE)
    assert graph_bytecode_inputs.get_external_object_by_index(0) is stream


@race(
    "fake_cuda_guard",
    "crashed",
    needs=Requirement("a CUDA build of torch", lambda: torch.version.cuda),
)
def compile_after_a_thread_has_ended() -> None:
    """It takes a machine without a GPU, which is what a forked process sees."""
    results = []

    def compile_for(rows: int) -> None:
        compiled = torch.compile(lambda x: x + 1, backend="eager", dynamic=False)
        results.append(compiled(X.repeat(rows, 1)))

    for rows in range(2, 6):
        thread = threading.Thread(target=compile_for, args=(rows,))
        thread.start()
        thread.join()
        spawn(threading.Event().wait)  # an idle thread takes over the storage of the ended one
    assert [len(result) for result in results] == [4, 6, 8, 10]
