import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

import torch_threadsafe_compile as library
from tests.harness import Gate, beside
from torch_threadsafe_compile._proof.races.flags import park_in_a_mode, pass_through_mode
from torch_threadsafe_compile._proof.races.support import X

from .support import fresh


@fresh
def test_a_mode_keeps_its_flag_through_disable():
    library.enable()
    gate = Gate()
    inside, _ = beside(gate, lambda: park_in_a_mode(gate), library.disable)
    assert inside is True
    assert is_in_torch_dispatch_mode() is False


@fresh
def test_a_mode_entered_before_enable_leaves_no_flag_behind():
    with pass_through_mode():
        library.enable()
    library.disable()
    assert is_in_torch_dispatch_mode() is False


@fresh
def test_dynamo_can_inline_the_rewritten_reader():
    library.enable()

    def shift(x):
        return x + is_in_torch_dispatch_mode(include_infra_modes=False)

    assert torch.equal(torch.compile(shift, backend="eager", fullgraph=True)(X), X)
