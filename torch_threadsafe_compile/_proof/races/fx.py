"""Beside FX's tracers."""

import contextlib
import math
from collections.abc import Iterator
from math import sqrt
from typing import Any

import torch
from torch import Tensor, nn

from ..._mechanisms import fair_lock
from ..interleaving import PATIENCE, Gate, beside, spawn
from . import race
from .support import (
    FX_ERROR,
    Counting,
    Pause,
    Pausing,
    X,
    backend_calling,
    compile_cold,
    first_in_first_out,
    forbid_waiting,
    overlap_at,
    traced_modules,
    while_parked,
)

_NOT_A_SUBMODULE = "not installed as a submodule"


@race("fx_tracing_flag", FX_ERROR)
def warm_call_beside_a_trace() -> None:
    compiled = torch.compile(lambda x: x * 3, backend="eager")
    compiled(X)
    assert torch.equal(while_parked(traced_modules, lambda: compiled(X)), X * 3)


@race("fx_module_methods", _NOT_A_SUBMODULE)
def eager_module_beside_a_trace() -> None:
    gate, module = Gate(), nn.Linear(4, 2)
    expected = module(X)
    modules, result = beside(gate, lambda: traced_modules(gate.park), lambda: module(X))
    assert torch.equal(result, expected)
    assert modules == ["first", "second"]


@race("fx_current_patcher", _NOT_A_SUBMODULE, masked_by=FX_ERROR)
def compile_in_a_worker_of_traced_code() -> None:
    fair_lock.STALL_SECONDS = 0.05

    def work() -> Any:
        compile_cold()
        return Pausing()(X)

    assert traced_modules(lambda: spawn(work).result(PATIENCE)) == ["first", "second"]


@race("fx_math", "had to wait|failed its guards", masked_by=f"{FX_ERROR}|{_NOT_A_SUBMODULE}")
def warm_use_of_math_beside_a_trace() -> None:
    backend = Counting()
    compiled = torch.compile(lambda x: x * math.sqrt(4), backend=backend)
    compiled(X)
    forbid_waiting()
    assert torch.equal(while_parked(traced_modules, lambda: compiled(X)), X * 2)
    assert (len(backend.compiles), len(backend.runs)) == (1, 2), "a warm call failed its guards"
    assert type(math) is type(fair_lock)


def annotations(module: torch.fx.GraphModule) -> list[Any]:
    return [node.meta.get("custom", {}).get("stage") for node in module.graph.nodes]


@contextlib.contextmanager
def _annotate_by_hand(annotation: dict[str, Any]) -> Iterator[None]:
    """What an interpreter does for an annotated node. torch 2.9 has no `annotate`."""
    node = torch.fx.Graph().placeholder("x")
    node.meta["custom"] = annotation
    with torch.fx.traceback.preserve_node_meta(), torch.fx.traceback.set_current_meta(node):
        yield


def park_in_an_annotation(gate: Gate) -> Any:
    with getattr(torch.fx.traceback, "annotate", _annotate_by_hand)({"stage": 1}):
        gate.park()
        return torch.fx.traceback.get_current_meta()["custom"]


@race("fx_node_metadata", "the annotation leaked")
def trace_beside_an_annotation() -> None:
    def trace() -> torch.fx.GraphModule:
        with torch.fx.traceback.preserve_node_meta():
            return torch.fx.symbolic_trace(Pausing())

    gate = Gate()
    inside, module = beside(gate, lambda: park_in_an_annotation(gate), trace)
    assert not any(annotations(module)), "the annotation leaked into another graph"
    assert inside == {"stage": 1}


def _trace_with_math(pause: Pause) -> torch.fx.GraphModule:
    def function(x: Tensor) -> Tensor:
        pause()
        return x * sqrt(x.size(0))

    return torch.fx.symbolic_trace(function)


@race("fx_trace_turn", "must be real number, not Proxy", masked_by="CURRENT_PATCHER is")
def overlapping_symbolic_traces() -> None:
    for graph in first_in_first_out(_trace_with_math, _trace_with_math):
        assert torch.equal(graph(X), X * sqrt(2))


@race("compile_turn", "the compile saw the trace's patches")
def trace_beside_a_compile() -> None:
    real_sqrt, seen = sqrt, []

    def compile_and_look(pause: Pause) -> Any:
        def look() -> None:
            pause()
            seen.append(sqrt)

        return torch.compile(lambda x: x * 2**0.5, backend=backend_calling(look))(X)

    result, _ = first_in_first_out(compile_and_look, _trace_with_math)
    assert seen == [real_sqrt], "the compile saw the trace's patches"
    assert torch.equal(result, X * sqrt(2))


@race("make_fx_turn", "a finished tracer is still current")
def overlapping_make_fx() -> None:
    from torch.fx.experimental import proxy_tensor

    for graph in overlap_at(
        proxy_tensor, "dispatch_trace", lambda: proxy_tensor.make_fx(lambda x: x * 2)(X)
    ):
        assert torch.equal(graph(X + 1), (X + 1) * 2)
    assert proxy_tensor._CURRENT_MAKE_FX_TRACER is None, "a finished tracer is still current"


@race("fx_lazy_graph_flag", "got a lazy module")
def new_graph_beside_a_compile() -> None:
    from torch.fx._lazy_graph_module import _LazyGraphModule, _make_graph_module

    made = while_parked(compile_cold, lambda: _make_graph_module(nn.Module(), torch.fx.Graph()))
    assert not isinstance(made, _LazyGraphModule), "got a lazy module"


@race("graph_module_code", "ran eagerly")
def graph_module_built_beside_a_compile() -> None:
    graph, backend = torch.fx.symbolic_trace(lambda x: x.sin()).graph, Counting()
    module = while_parked(compile_cold, lambda: torch.fx.GraphModule(nn.Module(), graph))
    outer = torch.compiler.disable(lambda x: module(x), recursive=False)
    torch.compile(lambda x: outer(x), backend=backend)(X)
    assert backend.runs, "ran eagerly"
