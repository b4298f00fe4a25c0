import pytest
import torch
from torch.fx import traceback

import torch_threadsafe_compile as library
from tests.harness import Gate, beside
from torch_threadsafe_compile._proof.races.fx import annotations, park_in_an_annotation
from torch_threadsafe_compile._proof.races.support import Pausing, X, forbid_waiting

from .support import fresh


@fresh
def test_a_warm_call_does_not_wait_for_an_export():
    library.enable()
    gate, compiled = Gate(), torch.compile(lambda x: x + 1, backend="eager")
    compiled(X)
    forbid_waiting()
    module = Pausing(gate.park)
    _, result = beside(
        gate, lambda: torch.export.export(module, (X,), strict=False), lambda: compiled(X)
    )
    assert torch.equal(result, X + 1)


@pytest.mark.skipif(not hasattr(traceback, "annotate"), reason="this torch has no annotate")
@fresh
def test_annotations_still_reach_compiled_graphs():
    library.enable()
    graphs = []

    def annotated(x):
        with traceback.annotate({"stage": 2}):
            return x.sin()

    backend = lambda graph, _: graphs.append(graph) or graph.forward  # noqa: E731
    torch.compile(annotated, backend=backend, fullgraph=True)(X)
    assert 2 in annotations(graphs[0])


@fresh
def test_an_annotation_survives_disable():
    library.enable()
    gate = Gate()
    inside, _ = beside(gate, lambda: park_in_an_annotation(gate), library.disable)
    assert inside == {"stage": 1}
    assert "custom" not in traceback.get_current_meta()
