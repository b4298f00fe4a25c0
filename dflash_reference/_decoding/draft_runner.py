"""The drafter's side of decoding: its KV cache of the context, and one block after another."""

import copy
import functools
from typing import Any

import torch
from torch import Tensor

from .._drafters.backbone import Drafter, Drafts, Draw, EmbedAndHead
from .._drafters.masks import Blocks, visible_keys
from .._drafters.rope import Rotation
from .kv_cache import KeyRanges, StaticKVCache


class DraftRunner:
    """Runs the drafter. A block's KV entries follow the context's, until those overwrite them."""

    def __init__(self, drafter: Drafter, embedding: Tensor, use_graphs: bool) -> None:
        self._drafter = _with_fused_rotation(drafter) if use_graphs else drafter
        self._embedding, self._size, config = embedding, drafter.config.block_size, drafter.config
        self._verified = config.draft_count + 1  # rows, which are never fewer than a block's
        shape = len(config.layer_types), config.num_key_value_heads, config.head_dim
        self._cache = StaticKVCache(*shape, embedding, use_graphs)
        self.length = 0  # of the context

    @torch.no_grad()
    def start(self, taps: Tensor) -> None:
        """Replace the context with a prompt's."""
        self.length = len(taps)
        self._cache.reserve(self.length + self._verified)
        self._write_context(taps, 0)

    @torch.no_grad()
    def draft(self, anchor: int) -> Tensor:
        """Fill the block after the context: [block_size, hidden]."""
        self._cache.reserve(self.length + self._verified)
        return self._cache.run("draft", self._fill_block, self._size, self.length, anchor)

    @torch.no_grad()
    def propose(self, anchor: int, frozen: EmbedAndHead, sample: Draw | None = None) -> Drafts:
        """Draft after the context. A greedy proposal replays whole, so `frozen` must not change."""
        if sample is not None:  # the random draws stay out of graphs
            hidden = self.draft(anchor)
            anchors = torch.full((1,), anchor, device=hidden.device)
            return self._drafter.propose(hidden, anchors, frozen, sample)

        def greedy(length: Tensor, anchors: Tensor) -> Drafts:
            return self._drafter.propose(self._fill_block(length, anchors), anchors, frozen)

        self._cache.reserve(self.length + self._verified)
        return self._cache.run("greedy", greedy, self._size, self.length, anchor)

    @torch.no_grad()
    def offer(self, taps: Tensor) -> None:
        """Write the verified block's rows. They count as context once they are kept."""
        self._cache.run("context", self._write_context, self._verified, taps, self.length)

    def keep(self, count: int) -> None:
        self.length += count

    def _write_context(self, taps: Tensor, start: Tensor | int) -> None:
        positions = start + torch.arange(len(taps), device=taps.device)
        pairs = self._drafter.context(taps.to(self._embedding.dtype), positions)
        new = [part for pair in pairs for part in pair]
        self._cache.rows.index_copy_(3, positions, torch.stack(new).unflatten(0, (-1, 2)))

    def _fill_block(self, length: Tensor, anchor: Tensor) -> Tensor:
        drafter, block = self._drafter, Blocks(length, torch.zeros_like(length), anchor)
        windows = drafter.config.windows
        ranges = {window: self._ranges(block, window) for window in set(windows)}
        no_rows = self._cache.rows[0, :, :, :0].unbind()  # `_attend` brings the context

        def run_layer(index: int, layer: Any, slots: Tensor, rotation: Rotation) -> Any:
            attend = functools.partial(self._attend, index)
            return layer(slots, rotation, no_rows, ranges[windows[index]], attend)

        return drafter.fill_blocks(block, self._embedding, run_layer)

    def _ranges(self, block: Blocks, window: int | None) -> KeyRanges:
        """Apply training's mask. Its two ranges of keys join, as the block follows the context."""
        config = self._drafter.config
        visible = visible_keys(block, config.block_size, 0, window, config.is_causal)
        positions = block.anchors + torch.arange(config.block_size, device=block.anchors.device)
        first = visible.context_start.minimum(block.anchors)
        return KeyRanges(positions, first, block.anchors + visible.block_end)

    def _attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, ranges: KeyRanges
    ) -> Tensor:
        scale = query.shape[-1] ** -0.5
        return self._cache.attend(ranges, layer, query, key, value, scale).transpose(1, 2)


def _with_fused_rotation(drafter: Drafter) -> Drafter:
    from .fused_norm import rms_norm

    def norm_and_rotate(norm: Any, heads: Tensor, rotation: Rotation) -> Tensor:
        by_row = heads.transpose(0, 1)
        return rms_norm(by_row, norm.weight, norm.eps, rotation=rotation).transpose(0, 1)

    fused = copy.deepcopy(drafter, {id(weight): weight for weight in drafter.parameters()})
    for layer in fused.layers:
        layer.self_attn.norm_and_rotate = norm_and_rotate
    return fused
