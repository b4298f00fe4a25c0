"""A Qwen3 decoder layer whose keys and values begin with the target's context.

There is no batch dimension: Q counts block slots and S context rows.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from .config import DrafterConfig
from .linear import Linear
from .rope import Rotation

KeysValues = tuple[Tensor, Tensor]  # each [key heads, rows, head_dim]
Attend = Callable[[Tensor, Tensor, Tensor, Any], Tensor]

# In backward, one program walks all the queries of a context tile and key head. With fewer heads
# than this, most of the GPU would wait for a few of them.
_LEAST_KEY_HEADS = 4
# For heads of 64, torch's own tiles take over three times as long in forward on an H200.
_SMALL_TILES = {
    "fwd_BLOCK_M": 64,
    "fwd_BLOCK_N": 64,
    "num_stages": 3,
    "num_warps": 4,
    "bwd_BLOCK_M1": 32,
    "bwd_BLOCK_N1": 64,
    "bwd_BLOCK_M2": 64,
    "bwd_BLOCK_N2": 32,
}


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | BlockMask) -> Tensor:
    if isinstance(mask, Tensor):
        return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
    if key.shape[1] < _LEAST_KEY_HEADS:
        groups = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    tiles: Any = _SMALL_TILES if query.shape[3] == 64 and query.dtype == torch.bfloat16 else None
    output = flex_attention(query, key, value, None, mask, enable_gqa=True, kernel_options=tiles)
    assert isinstance(output, Tensor)
    return output


class Attention(nn.Module):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.head_dim, width, bias = config.head_dim, config.hidden_size, config.attention_bias
        self.q_proj = Linear(width, config.num_attention_heads * self.head_dim, bias)
        self.k_proj = nn.Linear(width, config.num_key_value_heads * self.head_dim, bias)
        self.v_proj = nn.Linear(width, config.num_key_value_heads * self.head_dim, bias)
        self.o_proj = Linear(config.num_attention_heads * self.head_dim, width, bias)
        self.q_norm = nn.RMSNorm(self.head_dim, config.rms_norm_eps)
        self.k_norm = nn.RMSNorm(self.head_dim, config.rms_norm_eps)

    @staticmethod
    def norm_and_rotate(norm: nn.RMSNorm, heads: Tensor, rotation: Rotation) -> Tensor:
        heads = norm(heads)
        (first, second), (cos, sin) = heads.chunk(2, dim=-1), rotation
        halves = [first * cos - second * sin, second * cos + first * sin]
        return torch.cat(halves, -1).to(heads.dtype)

    def keys_values(self, rows: Tensor, rotation: Rotation) -> KeysValues:
        keys = self.norm_and_rotate(self.k_norm, self._heads(self.k_proj(rows)), rotation)
        return keys, self._heads(self.v_proj(rows))

    def forward(
        self, slots: Tensor, rotation: Rotation, context: KeysValues, mask: Any, attend: Attend
    ) -> Tensor:
        query = self.norm_and_rotate(self.q_norm, self._heads(self.q_proj(slots)), rotation)
        own = self.keys_values(slots, rotation)
        key, value = torch.cat([context[0], own[0]], 1), torch.cat([context[1], own[1]], 1)
        mixed = attend(query[None], key[None], value[None], mask)[0]
        output: Tensor = self.o_proj(mixed.transpose(0, 1).flatten(1))
        return output

    def _heads(self, rows: Tensor) -> Tensor:
        return rows.view(len(rows), -1, self.head_dim).transpose(0, 1)


class SwiGLU(nn.Module):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.gate_proj = Linear(config.hidden_size, config.intermediate_size)
        self.up_proj = Linear(config.hidden_size, config.intermediate_size)
        self.down_proj = Linear(config.intermediate_size, config.hidden_size)

    def forward(self, slots: Tensor) -> Tensor:
        output: Tensor = self.down_proj(F.silu(self.gate_proj(slots)) * self.up_proj(slots))
        return output


class Layer(nn.Module):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.self_attn = Attention(config)
        self.mlp = SwiGLU(config)
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(
        self,
        slots: Tensor,
        rotation: Rotation,
        context: KeysValues,
        mask: Any,
        attend: Attend = attend,
    ) -> Tensor:
        """Update `slots`, [Q, hidden]. No layer updates the context."""
        slots = slots + self.self_attn(self.input_layernorm(slots), rotation, context, mask, attend)
        output: Tensor = slots + self.mlp(self.post_attention_layernorm(slots))
        return output
