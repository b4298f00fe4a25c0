"""A layer whose attention and MLP each lie between two short causal convolutions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..layers import Attend, KeysValues, Layer, attend
from ..linear import Linear
from ..rope import Rotation
from .config import DFlash2Config
from .convolution import convolve


class DynamicConvolutions(nn.Module):
    """Convolves a sublayer's input and output over the slots of each block.

    A coefficient is a weight of its channel, plus a term of its group that the slot's input gives.
    """

    def __init__(self, config: DFlash2Config) -> None:
        super().__init__()
        width, self.block_size = config.hidden_size, config.block_size
        self.kernel_size, self.groups = config.conv_kernel_size, width // config.conv_group_size
        self.base_kernel = nn.Parameter(torch.empty(2, self.kernel_size, width))
        self.kernel_projection = Linear(width, 2 * self.kernel_size * self.groups)

    def forward(self, slots: Tensor, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        shape = 2, self.kernel_size, self.groups
        dynamic = self.kernel_projection(slots).view(-1, self.block_size, *shape)
        base = self.base_kernel.view(*shape, -1)
        output = sublayer(convolve(slots, base[0], dynamic[:, :, 0]))
        return convolve(output, base[1], dynamic[:, :, 1])


class DFlash2Layer(Layer):
    def __init__(self, config: DFlash2Config) -> None:
        super().__init__(config)
        self.attention_conv = DynamicConvolutions(config)
        self.mlp_conv = DynamicConvolutions(config)

    def forward(
        self,
        slots: Tensor,
        rotation: Rotation,
        context: KeysValues,
        mask: Any,
        attend: Attend = attend,
    ) -> Tensor:
        def attention(rows: Tensor) -> Any:
            return self.self_attn(rows, rotation, context, mask, attend)

        slots = slots + self.attention_conv(self.input_layernorm(slots), attention)
        output: Tensor = slots + self.mlp_conv(self.post_attention_layernorm(slots), self.mlp)
        return output
