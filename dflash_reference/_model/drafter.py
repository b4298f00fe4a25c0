"""The drafter, which fills many blocks at once."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import DrafterConfig
from .layers import KeysValues, Layer, rotation_at
from .masks import Blocks, dense_mask, tiled_mask, visible_keys
from .rope import Rotation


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

    @property
    def context_modules(self) -> list[nn.Module]:
        """Those that `context` uses."""
        attention = [layer.self_attn for layer in self.layers]
        shared = [part for each in attention for part in (each.k_proj, each.v_proj, each.k_norm)]
        return [self.fc, self.hidden_norm, *shared]

    def context(self, taps: Tensor, positions: Tensor) -> list[KeysValues]:
        """Each layer's keys and values for rows of taps, [S, taps * hidden]."""
        fused, rotation = self.hidden_norm(self.fc(taps)), rotation_at(positions, self.config)
        return [layer.self_attn.keys_values(fused, rotation) for layer in self.layers]

    def masked_blocks(self, blocks: Blocks, embedding: Tensor) -> tuple[Tensor, Rotation]:
        """The first layer's input, [blocks * block_size, hidden], and every layer's rotation."""
        size = self.config.block_size
        tokens = F.pad(
            blocks.anchor_tokens[:, None], (0, size - 1), value=self.config.mask_token_id
        )
        anchors = blocks.anchors - blocks.document_starts
        positions = anchors[:, None] + torch.arange(size, device=anchors.device)
        return F.embedding(tokens.flatten(), embedding), rotation_at(
            positions.flatten(), self.config
        )

    def layer_masks(self, blocks: Blocks, length: int, tiled: bool) -> list[Any]:
        """Each layer's mask over `length` context rows. Layers of one kind share theirs."""
        build = tiled_mask if tiled else dense_mask
        size, is_causal = self.config.block_size, self.config.is_causal
        by_window = {
            window: build(visible_keys(blocks, size, length, window, is_causal), length)
            for window in set(self.config.windows)
        }
        return [by_window[window] for window in self.config.windows]

    def forward(self, context: list[KeysValues], blocks: Blocks, embedding: Tensor) -> Tensor:
        """Fill the blocks, with dense masks: [blocks * block_size, hidden]."""
        slots, rotation = self.masked_blocks(blocks, embedding)
        masks = self.layer_masks(blocks, context[0][0].shape[1], tiled=False)
        for layer, mask, keys_values in zip(self.layers, masks, context, strict=True):
            slots = layer(slots, rotation, keys_values, mask)
        output: Tensor = self.norm(slots)
        return output

    def document_context(self, taps: Tensor) -> list[KeysValues]:
        """For one document, from its start."""
        return self.context(taps, torch.arange(len(taps), device=taps.device))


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
