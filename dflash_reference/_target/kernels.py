"""The kernels of a hybrid target's linear-attention layers: which are bound, and binding others.

transformers chooses each function's implementation on import and swallows import errors. A function
keeps its name either way, so the choice is read from its closure.
"""

import importlib
import importlib.util
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal

import torch
from torch import Tensor

from .._base.errors import one_line

FLA, CONVOLUTION = "flash-linear-attention", "causal-conv1d"
_FLA_CONVOLUTIONS = "fla.modules.causal_conv1d"


def _fla_convolution(
    rows: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Any = None, **packing: Any
) -> Tensor:
    """Run fla's causal convolution. It has channels after time, and transformers before."""
    output: Tensor = importlib.import_module(_FLA_CONVOLUTIONS).causal_conv1d(
        rows.transpose(1, 2),
        weight,
        bias,
        activation=activation,
        cu_seqlens=packing.get("cu_seq_lens_q"),
        chunk_indices=packing.get("chunk_indices"),
    )[0]
    return output.transpose(1, 2)


def _fla_convolution_step(
    row: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Any = None
) -> Tensor:
    output: Tensor = importlib.import_module(_FLA_CONVOLUTIONS).causal_conv1d_update(
        row[:, :, 0], state, weight=weight, bias=bias, activation=activation
    )[0]
    return output[:, :, None]


STAND_INS: dict[str, Callable[..., Tensor]] = {
    "causal_conv1d_fn": _fla_convolution,
    "causal_conv1d_update": _fla_convolution_step,
}
_SOURCES = {
    "torch_chunk_gated_delta_rule": (FLA, "fla.ops.gated_delta_rule"),
    "torch_recurrent_gated_delta_rule": (FLA, "fla.ops.gated_delta_rule"),
    "causal_conv1d_fn": (CONVOLUTION, "causal_conv1d"),
    "causal_conv1d_update": (CONVOLUTION, "causal_conv1d"),
}


@dataclass(frozen=True)
class Kernel:
    function: str  # its name in transformers
    package: str
    state: Literal["bound", "missing", "broken"]
    detail: str  # the module that is bound, or the error
    has_stand_in: bool = False  # flash-linear-attention's convolution

    @property
    def is_fast(self) -> bool:
        return self.state == "bound" or self.has_stand_in


@dataclass(frozen=True)
class _ByDevice:
    """Dispatches by device in place of `original`: transformers 5.17 gives Triton CPU tensors."""

    original: Any
    on_cuda: Callable[..., Any]
    reference: Callable[..., Any]

    def __call__(self, first: Tensor, *args: Any, **kwargs: Any) -> Any:
        has_kernel = first.is_cuda and kwargs.get("dilation", 1) == 1
        return (self.on_cuda if has_kernel else self.reference)(first, *args, **kwargs)


def inspect_kernels(modeling: ModuleType, devices: list[torch.device]) -> list[Kernel]:
    """Return the linear-attention kernels, if any, that a model would run on these GPUs."""
    if not all(hasattr(modeling, function) for function in _SOURCES):
        return []
    return [_inspect(modeling, function, devices) for function in _SOURCES]


def bind_kernels(modeling: ModuleType, devices: list[torch.device]) -> None:
    """Give each function its fastest implementation that works, in this whole process."""
    for kernel in inspect_kernels(modeling, devices):
        original = _original(modeling, kernel.function)
        reference = on_cuda = _closure(original).get("torch_function", original)
        if kernel.state == "bound":
            on_cuda = original
        elif kernel.has_stand_in:
            on_cuda = STAND_INS[kernel.function]
        current = getattr(modeling, kernel.function)
        if not devices and isinstance(current, _ByDevice):  # only a GPU shows a broken build
            continue
        setattr(modeling, kernel.function, _ByDevice(original, on_cuda, reference))


def _original(modeling: ModuleType, function: str) -> Any:
    current = getattr(modeling, function)
    return current.original if isinstance(current, _ByDevice) else current


def _closure(function: Any) -> dict[str, Any]:
    if isinstance(function, torch.nn.Module):  # where the `kernels` package is installed
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
    return dict(inspect.getclosurevars(function).nonlocals) if inspect.isfunction(function) else {}


def _inspect(modeling: ModuleType, function: str, devices: list[torch.device]) -> Kernel:
    package, module = _SOURCES[function]
    root = module.partition(".")[0]
    bound = _closure(_original(modeling, function)).get("implementation")
    source = getattr(bound, "__module__", "")
    if source.partition(".")[0] == root:
        error = _launch_error(devices) if package == CONVOLUTION else None
        if error is None:
            return Kernel(function, package, "bound", source)
    elif bound is None:
        error = "this transformers release hides what it has bound"
    else:
        error = _import_error(module) or "it imports now, but transformers did not bind it"
    has_stand_in = function in STAND_INS and not _import_error(_FLA_CONVOLUTIONS)
    is_installed = importlib.util.find_spec(root) is not None
    return Kernel(function, package, "broken" if is_installed else "missing", error, has_stand_in)


def _import_error(module: str) -> str | None:
    try:
        importlib.import_module(module)
    except Exception as error:
        return f"{type(error).__name__}: {one_line(error)}"
    return None


def _launch_error(devices: list[torch.device]) -> str | None:
    """Launch causal-conv1d on each GPU and return any error: a build for others still imports."""
    convolve = importlib.import_module("causal_conv1d").causal_conv1d_fn
    for device in devices:
        try:
            convolve(torch.ones(1, 8, 8, device=device), torch.ones(8, 4, device=device)).cpu()
        except RuntimeError as error:
            return f"on {device}: {one_line(error)}"
    return None
