"""torch's temporary state on a model or a fake mode that threads share."""

import contextlib
import os
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from . import race
from .support import Counting, Pause, X, first_in_first_out, forbid_waiting, while_parked


def _serve_beside(borrow: Callable[[nn.Module], object]) -> None:
    """Call a model, eagerly and compiled, while `borrow` is inside that model's forward."""
    here = threading.local()

    class Served(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.linear = nn.Linear(4, 4)

        def forward(self, x: torch.Tensor) -> Any:
            if not torch.compiler.is_dynamo_compiling() and hasattr(here, "pause"):
                here.pause()
            return (self.linear(x),)

    def borrow_and_pause(pause: Pause) -> None:
        here.pause = pause
        borrow(model)

    model, backend = Served(), Counting()
    compiled = torch.compile(model, backend=backend)
    (expected,) = compiled(X)
    forbid_waiting()

    def serve() -> None:
        assert type(model.linear.weight) is nn.Parameter, "the model has other weights"
        assert torch.equal(model(X)[0], expected) and torch.equal(compiled(X)[0], expected)

    while_parked(borrow_and_pause, serve)
    assert len(backend.compiles) == 1, "compiled again"


@race("functional_call", "other weights")
def model_beside_its_functional_call() -> None:
    def gradient(model: nn.Module) -> None:
        def loss(weight: torch.Tensor) -> Any:
            return torch.func.functional_call(model, {"linear.weight": weight}, X)[0].sum()

        assert torch.allclose(torch.func.grad(loss)(torch.zeros(4, 4)), X.sum(0).expand(4, 4))

    _serve_beside(gradient)


@race("exported_module", "other weights")
def model_beside_its_export() -> None:
    def export(model: nn.Module) -> None:
        kept = ("linear",)  # export puts hooks on these
        program = torch.export.export(model, (X,), preserve_module_call_signature=kept)
        assert program.graph_signature.parameters == ("linear.weight", "linear.bias")

    _serve_beside(export)


@race("aot_exported_module", "other weights")
def model_beside_its_aot_export() -> None:
    from torch._functorch import aot_autograd

    _serve_beside(lambda model: aot_autograd.aot_export_module(model, (X,), trace_joint=False))


@race("onnx_exported_module", "in eval mode")
def model_beside_its_onnx_export() -> None:
    class Stop(Exception):
        """Ends the export before it needs the onnx package."""

    model = nn.Sequential(nn.Dropout())

    def export(pause: Pause) -> None:
        def pause_and_stop(*_: object) -> None:
            pause()
            raise Stop

        model.register_forward_pre_hook(pause_and_stop)
        with contextlib.suppress(Stop):
            torch.onnx.export(model, (X,), os.devnull, dynamo=False)

    assert while_parked(export, lambda: model[0].training), "the model is in eval mode"


@race("fake_mode_state", "on the meta device")
def threads_share_a_fake_mode() -> None:
    from torch._subclasses.fake_tensor import FakeTensorMode, in_kernel_invocation_manager

    mode = FakeTensorMode()
    fake = mode.from_tensor(X)

    def run_kernel(pause: Pause) -> None:
        with in_kernel_invocation_manager(mode):
            pause()

    def enter_within_another(pause: Pause) -> None:
        with FakeTensorMode() as outer:
            with mode:
                pause()
            made: Any = torch.ones(2)
            assert made.fake_mode is outer, "restored another thread's mode"

    assert while_parked(run_kernel, lambda: fake.device).type == "cpu", "it is on the meta device"
    assert while_parked(run_kernel, lambda: fake + 1).shape == X.shape
    first_in_first_out(enter_within_another, enter_within_another)
