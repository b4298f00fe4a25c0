"""A short causal convolution over the slots of each block, with coefficients that vary by slot."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def convolve(slots: Tensor, base: Tensor, dynamic: Tensor) -> Tensor:
    """`base` is [kernel, groups, group], and `dynamic` [blocks, slots, kernel, groups]."""
    if slots.is_cuda and slots.requires_grad:
        output: Tensor = _WithFusedBackward.apply(slots, base, dynamic)  # type: ignore[no-untyped-call]
        return output
    return _convolve(slots, base, dynamic)


def _convolve(slots: Tensor, base: Tensor, dynamic: Tensor) -> Tensor:
    blocks = slots.view(*dynamic.shape[:2], *base.shape[1:])
    total = (base[0] + dynamic[:, :, 0, :, None]) * blocks
    for back in range(1, len(base)):
        earlier = F.pad(blocks, (0, 0, 0, 0, back, 0))[:, : blocks.shape[1]]
        total = total.addcmul(base[back] + dynamic[:, :, back, :, None], earlier)
    return total.reshape(slots.shape)


@torch.library.custom_op("dflash_reference::convolution_gradients", mutates_args=())
def _gradients(
    by_output: Tensor, slots: Tensor, base: Tensor, dynamic: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    from .kernels import convolution_gradients

    return convolution_gradients(*map(Tensor.contiguous, (by_output, slots, base, dynamic)))


@_gradients.register_fake
def _gradient_shapes(_by_output: Tensor, *arguments: Tensor) -> tuple[Tensor, ...]:
    return tuple(each.new_empty(each.shape) for each in arguments)


class _WithFusedBackward(torch.autograd.Function):
    """Inductor fuses the forward with its neighbours, but would reread everything in backward."""

    @staticmethod
    def forward(ctx: Any, slots: Tensor, base: Tensor, dynamic: Tensor) -> Tensor:
        ctx.save_for_backward(slots, base, dynamic)
        return _convolve(slots, base, dynamic)

    @staticmethod
    def backward(ctx: Any, *gradient: Tensor) -> Any:
        return _gradients(gradient[0], *ctx.saved_tensors)
