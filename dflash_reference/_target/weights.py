"""Reads a loaded target's weights, whether they are dense, quantized, adapted or offloaded."""

import copy
from collections.abc import Iterator
from typing import Any, cast

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._base.copies import safe_copies

_ROWS_AT_ONCE = 1024


def is_plain(model: Any) -> bool:
    """Whether all weights are dense and on one device, as compiled and replayed code needs."""
    is_spread = any(hasattr(module, "_hf_hook") for module in model.modules())
    return not (is_spread or getattr(model, "hf_quantizer", None) or hasattr(model, "peft_config"))


def copy_modules(model: Any) -> Any:
    """Copy the modules, and share every tensor. Quantized weights are not all parameters."""
    with _ShareTensors():
        return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


class _ShareTensors(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is Tensor.__deepcopy__ else func(*args, **(kwargs or {}))


@torch.no_grad()
@safe_copies()
def dense_embedding(module: Any, rows: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return [rows, hidden], without the scale that some embeddings apply."""
    if _is_dense(module, dtype):
        return cast(Tensor, module.weight.detach().to(device))
    table = module(torch.arange(rows, device=device)).to(device)
    scales = [part.embed_scale for part in module.modules() if hasattr(part, "embed_scale")]
    return cast(Tensor, (table / float(scales[0]) if scales else table).to(dtype))


@torch.no_grad()
@safe_copies()
def dense_head(
    module: Any, width: int, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    """Return the weight and the bias. Any kind of linear layer reveals them on unit vectors."""
    bias = None if module.bias is None else module.bias.detach()
    if _is_dense(module, dtype):
        return module.weight.detach().to(device), None if bias is None else bias.to(device)
    units = torch.eye(width, device=device, dtype=dtype)
    at_zero = 0 if bias is None else module(torch.zeros_like(units[:1]))[0].to(device, dtype)
    parts = [(module(part).to(device, dtype) - at_zero).T for part in units.split(_ROWS_AT_ONCE)]
    return torch.cat(parts, 1), at_zero if isinstance(at_zero, Tensor) else None


def _is_dense(module: Any, dtype: torch.dtype) -> bool:
    weight = getattr(module, "weight", None)
    is_wrapped = any(module.children()) or hasattr(module, "weight_scale")
    is_own = type(weight) is nn.Parameter and not weight.is_meta and not is_wrapped
    return is_own and (weight.dtype == dtype or weight.dtype == torch.float32)  # type: ignore[union-attr]


def bit_sums(model: Any) -> list[int]:
    """Sum the weights' bits in bfloat16, and their squares. No device or dtype changes these."""
    total = squares = 0
    for weight in _weights(model):
        is_subclass = type(weight.detach()) is not Tensor and hasattr(weight, "__tensor_flatten__")
        for piece in (weight.dequantize() if is_subclass else weight.data).flatten().split(2**22):
            bits = piece.to(torch.bfloat16).view(torch.int16).long()
            total, squares = total + int(bits.sum()), squares + int(bits.square().sum())
    return [total, squares]


def _weights(model: Any) -> Iterator[Tensor]:
    for name, weight in list(model.named_parameters()):
        if weight.is_meta:  # offloaded
            owner, _, own_name = name.rpartition(".")
            with align_module_device(module := model.get_submodule(owner), "cpu"):
                weight = getattr(module, own_name).detach()
        yield weight
    if getattr(model, "hf_quantizer", None):
        yield from (each for name, each in model.named_buffers() if name.endswith("qweight"))
