"""The drafter: many blocks at once for training, one block against a cache for decoding."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import DrafterConfig
from .layers import Attend, KeysValues, Layer, Rotation, append_rows, attend, rotation_at
from .masks import Visible, dense_mask, tiled_mask, visible_keys


@dataclass(frozen=True)
class FrozenEnds:
    """The target's embedding and head, which the drafter borrows and never trains."""

    embedding: Tensor  # [vocabulary, hidden]
    head: Tensor  # [vocabulary, hidden]
    head_bias: Tensor | None

    def logits(self, hidden: Tensor) -> Tensor:
        """`hidden` must be 2-D: on a CPU, a sliced 3-D input makes this 20 times slower."""
        return F.linear(hidden, self.head, self.head_bias)

    def greedy_tokens(self, hidden: Tensor) -> Tensor:
        """For a block's few rows, this order of factors is four times faster on a CPU in fp32."""
        logits = self.head @ hidden.T
        return (logits if self.head_bias is None else logits + self.head_bias[:, None]).argmax(0)

    def to(self, device: torch.device, dtype: torch.dtype) -> "FrozenEnds":
        embedding = self.embedding.to(device, dtype)
        head = embedding if self.head.is_set_to(self.embedding) else self.head.to(device, dtype)
        bias = None if self.head_bias is None else self.head_bias.to(device, dtype)
        return FrozenEnds(embedding, head, bias)

    def with_head_rows(self, rows: Tensor) -> "FrozenEnds":
        bias = None if self.head_bias is None else self.head_bias[rows]
        return FrozenEnds(self.embedding, self.head[rows], bias)


def run_layer(
    layer: Layer,
    slots: Tensor,
    slot_rotation: Rotation,
    context: Tensor,
    context_rotation: Rotation,
    mask: Any,
    attend: Attend = attend,
) -> Tensor:
    """One layer of a training pass: the unit that is compiled and checkpointed."""
    keys_values = layer.self_attn.keys_values(context, context_rotation)
    output: Tensor = layer(slots, slot_rotation, keys_values, mask, attend)
    return output


class Drafter(nn.Module):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.config, width = config, config.hidden_size
        self.fc = nn.Linear(len(config.target_layer_ids) * width, width, bias=False)
        self.hidden_norm = nn.RMSNorm(width, config.rms_norm_eps)
        self.layers: Any = nn.ModuleList(Layer(config) for _ in config.layer_types)
        self.norm = nn.RMSNorm(width, config.rms_norm_eps)

    @classmethod
    def with_weights(cls, config: DrafterConfig, weights: dict[str, Tensor]) -> "Drafter":
        with torch.device("meta"):
            drafter = cls(config)
        drafter.load_state_dict(weights, assign=True)
        return drafter

    def forward(
        self,
        taps: Tensor,
        anchors: Tensor,
        anchor_tokens: Tensor,
        embedding: Tensor,
        run_layer: Callable[..., Tensor] = run_layer,
    ) -> Tensor:
        """Fill a block at each anchor: [S, taps * hidden] and [N] to [N * block_size, hidden]."""
        context = self.hidden_norm(self.fc(taps))
        context_rotation = rotation_at(torch.arange(len(taps), device=taps.device), self.config)
        slots, slot_rotation = self._masked_blocks(anchors, anchor_tokens, embedding)
        # With an input like the others', the first layer shares their compiled graph.
        slots.requires_grad_(torch.is_grad_enabled())
        masks = self._layer_masks(anchors, len(taps), tiled_mask if taps.is_cuda else dense_mask)
        for layer, mask in zip(self.layers, masks, strict=True):
            slots = run_layer(layer, slots, slot_rotation, context, context_rotation, mask)
        output: Tensor = self.norm(slots)
        return output

    def extend_cache(self, cache: list[KeysValues], taps: Tensor) -> list[KeysValues]:
        """Append context rows to each layer's keys and values. An empty list starts a cache."""
        start = cache[0][0].shape[1] if cache else 0
        positions = torch.arange(start, start + len(taps), device=taps.device)
        context, rotation = self.hidden_norm(self.fc(taps)), rotation_at(positions, self.config)
        rows = [layer.self_attn.keys_values(context, rotation) for layer in self.layers]
        return list(map(append_rows, cache, rows)) if cache else rows

    def draft(self, cache: list[KeysValues], anchor_token: int, embedding: Tensor) -> Tensor:
        """Fill the block that follows the cached context: [block_size, hidden]."""
        length = cache[0][0].shape[1]
        anchor, token = torch.tensor([[length], [anchor_token]], device=embedding.device)
        slots, rotation = self._masked_blocks(anchor, token, embedding)
        masks = self._layer_masks(anchor, length, dense_mask)
        for layer, mask, context in zip(self.layers, masks, cache, strict=True):
            slots = layer(slots, rotation, context, mask, attend)
        output: Tensor = self.norm(slots)
        return output

    def _layer_masks(
        self, anchors: Tensor, length: int, build: Callable[[Visible, int], Any]
    ) -> list[Any]:
        """Each layer's mask over `length` context rows. Layers of one kind share theirs."""
        by_window = {
            window: build(visible_keys(anchors, self.config.block_size, length, window), length)
            for window in set(self.config.windows)
        }
        return [by_window[window] for window in self.config.windows]

    def _masked_blocks(
        self, anchors: Tensor, anchor_tokens: Tensor, embedding: Tensor
    ) -> tuple[Tensor, Rotation]:
        size = self.config.block_size
        tokens = F.pad(anchor_tokens[:, None], (0, size - 1), value=self.config.mask_token_id)
        positions = anchors[:, None] + torch.arange(size, device=anchors.device)
        return embedding[tokens.flatten()], rotation_at(positions.flatten(), self.config)


def initial_weights(config: DrafterConfig, seed: int) -> dict[str, Tensor]:
    """Random fp32 weights, from a generator of their own that no other thread can disturb."""
    generator = torch.Generator().manual_seed(seed % 2**64)
    with torch.device("meta"):
        shapes = {name: weight.shape for name, weight in Drafter(config).named_parameters()}
    return {
        name: torch.ones(shape)
        if len(shape) == 1
        else torch.empty(shape).normal_(0, 0.02, generator=generator)
        for name, shape in shapes.items()
    }
