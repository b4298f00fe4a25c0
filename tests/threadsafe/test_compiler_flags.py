import torch

import torch_threadsafe_compile as library
from torch_threadsafe_compile._proof.races.support import X

from .support import fresh


@fresh
def test_dynamo_still_folds_the_flags():
    library.enable()

    def shift(x):
        return x + torch.compiler.is_compiling()

    assert torch.equal(torch.compile(shift, backend="eager", fullgraph=True)(X), X + 1)
    assert torch.equal(shift(X), X)
