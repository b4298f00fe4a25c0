"""Checksums of every bit of a loaded target. Resuming's fingerprint ignores dtype and order."""

import zlib
from collections.abc import Iterator
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor


def hash_weights(model: Any) -> dict[str, object]:
    """Checksum each tensor, and add the settings of an adapter that is not merged into them."""
    found: dict[str, object] = {}
    for name, value in model.state_dict().items():
        if getattr(value, "is_meta", False):  # offloaded
            owner, _, own_name = name.rpartition(".")
            with align_module_device(module := model.get_submodule(owner), "cpu"):
                value = module.state_dict()[own_name]
        found[name] = list(_checksums(value))
    adapters = getattr(model, "peft_config", {}).values()
    return found | {"adapters": [each.to_dict() for each in adapters]}


def _checksums(value: Any) -> Iterator[object]:
    if hasattr(value, "__tensor_flatten__"):  # a quantized tensor, made of plain ones
        for name in value.__tensor_flatten__()[0]:
            yield from _checksums(getattr(value, name))
    elif isinstance(value, Tensor):
        yield value.dtype, value.shape
        yield from (zlib.crc32(bytes_of(piece.cpu())) for piece in value.flatten().split(2**26))
    else:
        yield repr(value)


def bytes_of(tensor: Tensor) -> memoryview:
    """View a host tensor as bytes, without a copy if it is contiguous."""
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().data
