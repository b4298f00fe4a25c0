import torch
from torch.utils._python_dispatch import TorchDispatchMode, is_in_torch_dispatch_mode

import torch_threadsafe_compile as library
from tests.harness import Gate, beside

from .support import X, check_race, fresh


class PassThrough(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


def park_in_a_mode(gate):
    with PassThrough():
        gate.park()
        return is_in_torch_dispatch_mode()


def flag_beside_a_mode():
    gate = Gate()
    inside, outside = beside(gate, lambda: park_in_a_mode(gate), is_in_torch_dispatch_mode)
    assert outside is False, "the flag leaked"
    assert inside is True


def test_flag_beside_a_mode():
    check_race(flag_beside_a_mode, "dispatch_mode_flags", "the flag leaked")


@fresh
def test_a_mode_keeps_its_flag_through_disable():
    library.enable()
    gate = Gate()
    inside, _ = beside(gate, lambda: park_in_a_mode(gate), library.disable)
    assert inside is True
    assert is_in_torch_dispatch_mode() is False


@fresh
def test_a_mode_entered_before_enable_leaves_no_flag_behind():
    with PassThrough():
        library.enable()
    library.disable()
    assert is_in_torch_dispatch_mode() is False


@fresh
def test_dynamo_can_inline_the_rewritten_reader():
    library.enable()

    def shift(x):
        return x + is_in_torch_dispatch_mode(include_infra_modes=False)

    assert torch.equal(torch.compile(shift, backend="eager", fullgraph=True)(X), X)
