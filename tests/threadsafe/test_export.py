"""What export overrides, and saving and loading its programs."""

import io
import math

import torch
from torch._export.serde import serialize
from torch.fx.experimental.proxy_tensor import get_proxy_mode

import torch_threadsafe_compile as library

from .support import X, check_race, export, fresh, overlap_at, while_parked


def builtins_beside_an_export():
    small, large, real_max = torch.tensor(1), torch.tensor(2), max
    results = while_parked(export, lambda: (math.pow(2, 3), max(small, large), min(small, large)))
    assert type(results[0]) is float, "got export's override"
    assert results[1] is large and results[2] is small
    assert max is real_max and type(math) is type(io)


def test_builtins_beside_an_export():
    check_race(builtins_beside_an_export, "export_builtins", "got export's override")


@fresh
def test_the_exporting_thread_keeps_its_overrides():
    library.enable(strict=True)

    class Padded(torch.nn.Module):
        def forward(self, x):
            return x.new_zeros(max(x.size(0), 5))

    shapes = [{0: torch.export.Dim("rows")}]
    module = torch.export.export(Padded(), (X,), dynamic_shapes=shapes, strict=False).module()
    assert [len(module(torch.ones(rows, 4))) for rows in (3, 7)] == [5, 7]


def proxy_mode_beside_an_export():
    assert while_parked(export, get_proxy_mode) is None, "saw export's mode"


def test_proxy_mode_beside_an_export():
    check_race(proxy_mode_beside_an_export, "pre_dispatch_modes", "saw export's mode")


def saved(program):
    torch.export.save(program, file := io.BytesIO())
    return file.getvalue()


def overlapping_saves():
    program = torch.export.export(torch.nn.ReLU(), (X,))
    for file in overlap_at(torch, "save", lambda: saved(program)):
        assert torch.equal(torch.export.load(io.BytesIO(file)).module()(X), X.relu())


def test_overlapping_saves():
    check_race(overlapping_saves, "export_files", "Refusing to stomp")


def overlapping_loads():
    file = saved(torch.export.export(torch.nn.ReLU(), (X,)))
    reader = serialize.GraphModuleDeserializer
    for program in overlap_at(
        reader, "deserialize_graph", lambda: torch.export.load(io.BytesIO(file))
    ):
        assert torch.equal(program.module()(X), X.relu())


def test_overlapping_loads():
    check_race(overlapping_loads, "export_files", "_CURRENT_DESERIALIZER|deserializing")


@fresh
def test_dynamo_can_trace_the_overrides_inside_an_export():
    library.enable(strict=True)

    class Branching(torch.nn.Module):
        def forward(self, x):
            return torch.cond(x.sum() < 1, lambda x: x * max(2, 3), lambda x: x * min(2, 3), (x,))

    assert torch.equal(torch.export.export(Branching(), (X,), strict=False).module()(X), X * 3)
