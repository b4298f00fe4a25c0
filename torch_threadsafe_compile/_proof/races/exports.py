"""What export overrides, and saving and loading its programs."""

import io
import math

import torch

from . import race
from .support import X, export, overlap_at, while_parked


@race("export_turn", "_EXPORT_MODULE_HIERARCHY")
def overlapping_exports() -> None:
    from torch.export import _trace

    for program in overlap_at(_trace, "make_fake_inputs", export):
        assert program.module()(X).shape == X.shape


@race("decomposition_turn", "mkldnn stayed off")
def overlapping_decompositions() -> None:
    programs = [torch.export.export(torch.nn.ReLU(), (X,)) for _ in range(2)]
    # By then each call has switched mkldnn off, and noted what to restore.
    for decomposed in overlap_at(
        torch.backends.nnpack, "set_flags", lambda: programs.pop().run_decompositions({})
    ):
        assert torch.equal(decomposed.module()(X), X.relu())
    assert torch._C._get_mkldnn_enabled(), "mkldnn stayed off"


@race("export_builtins", "math.pow returned an int")
def builtins_beside_an_export() -> None:
    small, large, real_max = torch.tensor(1), torch.tensor(2), max
    results = while_parked(export, lambda: (math.pow(2, 3), max(small, large), min(small, large)))
    assert type(results[0]) is float, "math.pow returned an int"
    assert results[1] is large and results[2] is small
    assert max is real_max and type(math) is type(io)


def _saved(program: torch.export.ExportedProgram) -> bytes:
    torch.export.save(program, file := io.BytesIO())
    return file.getvalue()


@race("export_files", "Refusing to stomp")
def overlapping_saves() -> None:
    program = torch.export.export(torch.nn.ReLU(), (X,))
    for file in overlap_at(torch, "save", lambda: _saved(program)):
        assert torch.equal(torch.export.load(io.BytesIO(file)).module()(X), X.relu())


@race("export_files", "_CURRENT_DESERIALIZER|deserializing")
def overlapping_loads() -> None:
    from torch._export.serde.serialize import GraphModuleDeserializer

    file = _saved(torch.export.export(torch.nn.ReLU(), (X,)))
    for program in overlap_at(
        GraphModuleDeserializer, "deserialize_graph", lambda: torch.export.load(io.BytesIO(file))
    ):
        assert torch.equal(program.module()(X), X.relu())
