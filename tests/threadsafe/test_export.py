"""What export overrides stays in force for the thread that exports."""

import pytest
import torch

import torch_threadsafe_compile as library
from torch_threadsafe_compile._proof.races.support import X

from .support import fresh


@fresh
def test_the_exporting_thread_keeps_its_overrides():
    library.enable(strict=True)

    class Padded(torch.nn.Module):
        def forward(self, x):
            return x.new_zeros(max(x.size(0), 5))

    shapes = [{0: torch.export.Dim("rows")}]
    module = torch.export.export(Padded(), (X,), dynamic_shapes=shapes, strict=False).module()
    assert [len(module(torch.ones(rows, 4))) for rows in (3, 7)] == [5, 7]


@pytest.mark.skipif(torch.__version__ < "2.10", reason="stock torch cannot trace its own either")
@fresh
def test_dynamo_can_trace_the_overrides_inside_an_export():
    library.enable(strict=True)

    class Branching(torch.nn.Module):
        def forward(self, x):
            return torch.cond(x.sum() < 1, lambda x: x * max(2, 3), lambda x: x * min(2, 3), (x,))

    assert torch.equal(torch.export.export(Branching(), (X,), strict=False).module()(X), X * 3)
