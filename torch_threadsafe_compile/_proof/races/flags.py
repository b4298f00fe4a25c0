"""Flags and contexts that one call sets for its own length."""

from typing import Any

import torch
from torch import Tensor

from ..interleaving import Gate, beside
from . import race
from .support import (
    Counting,
    Pause,
    Pausing,
    X,
    export,
    first_in_first_out,
    torch_has,
    while_parked,
)


@race("compiler_flags", r"is_compiling\(\) or is_exporting\(\) is true")
def flags_beside_an_export() -> None:
    def flags() -> tuple[bool, bool]:
        return torch.compiler.is_compiling(), torch.compiler.is_exporting()

    def park_then_look() -> None:
        gate.park()
        inside.add(flags())

    gate, inside = Gate(), set[tuple[bool, bool]]()
    _, outside = beside(gate, lambda: export(park_then_look), flags)
    assert outside == (False, False), "is_compiling() or is_exporting() is true"
    assert inside == {(True, True)}


def pass_through_mode() -> Any:
    from torch.utils._python_dispatch import TorchDispatchMode

    class PassThrough(TorchDispatchMode):
        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return op(*args, **(kwargs or {}))

    return PassThrough()  # type: ignore[no-untyped-call]


def park_in_a_mode(gate: Gate) -> bool:
    from torch.utils._python_dispatch import is_in_torch_dispatch_mode

    with pass_through_mode():
        gate.park()
        return is_in_torch_dispatch_mode()


@race("dispatch_mode_flags", r"is_in_torch_dispatch_mode\(\) is true")
def flag_beside_a_dispatch_mode() -> None:
    from torch.utils._python_dispatch import is_in_torch_dispatch_mode

    gate = Gate()
    inside, outside = beside(gate, lambda: park_in_a_mode(gate), is_in_torch_dispatch_mode)
    assert outside is False, "is_in_torch_dispatch_mode() is true"
    assert inside is True


@race("pre_dispatch_modes", "saw export's mode")
def proxy_mode_beside_an_export() -> None:
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    assert while_parked(export, get_proxy_mode) is None, "saw export's mode"


@race("fake_kernel_context", "another thread's context")
def overlapping_fake_kernels() -> None:
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    pauses: list[Pause] = []

    @torch.library.custom_op("threadsafe_races::some_rows", mutates_args=())
    def some_rows(x: Tensor) -> Tensor:
        return x[:1].clone()

    @some_rows.register_fake
    def _(x: Tensor) -> Tensor:
        pauses.pop()()
        return x.new_empty(torch.library.get_ctx().new_dynamic_size())

    def call(pause: Pause) -> None:
        pauses.append(pause)
        with FakeTensorMode(shape_env=ShapeEnv()) as mode:
            size = some_rows(torch.ones(2)).size(0)
        assert size.node.shape_env is mode.shape_env, "got another thread's context"

    first_in_first_out(call, call)


@race(
    "optimized_module_flag",
    "the flag is stuck",
    needs=torch_has("_dynamo.eval_frame", "_is_in_optimized_module"),
)
def overlapping_compiled_modules() -> None:
    def call(pause: Pause) -> None:
        torch.compile(Pausing(), backend=Counting(on_run=pause))(X)

    first_in_first_out(call, call)
    assert not torch._dynamo.eval_frame._is_in_optimized_module(), "the flag is stuck"
