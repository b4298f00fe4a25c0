import torch

import torch_threadsafe_compile as library
from tests.harness import Gate, beside

from .support import Pausing, X, check_race, fresh


def flags():
    return torch.compiler.is_compiling(), torch.compiler.is_exporting()


def flags_beside_an_export():
    gate, inside = Gate(), []
    module = Pausing(lambda: (gate.park(), inside.append(flags())))
    _, outside = beside(gate, lambda: torch.export.export(module, (X,), strict=False), flags)
    assert outside == (False, False), "the flags leaked"
    assert set(inside) == {(True, True)}


def test_flags_beside_an_export():
    check_race(flags_beside_an_export, "compiler_flags", "the flags leaked")


@fresh
def test_dynamo_still_folds_the_flags():
    library.enable()

    def shift(x):
        return x + torch.compiler.is_compiling()

    assert torch.equal(torch.compile(shift, backend="eager", fullgraph=True)(X), X + 1)
    assert torch.equal(shift(X), X)
