"""The drafter's side of decoding: its cache of the context, and one block after another."""

import copy
import functools

import torch
from torch import Tensor

from .._model.drafter import Drafter
from .._model.masks import Blocks, visible_keys
from .fixed_cache import FixedCache, Runs


class Drafting:
    """A block's keys and values follow the context's, until more context overwrites them."""

    def __init__(self, drafter: Drafter, embedding: Tensor, replays: bool) -> None:
        self._drafter = _with_fused_rotation(drafter) if replays else drafter
        self._embedding, self._size, config = embedding, drafter.config.block_size, drafter.config
        self._cache = FixedCache(
            len(config.layer_types), config.num_key_value_heads, config.head_dim, embedding, replays
        )
        self.length = 0  # of the context

    @torch.no_grad()
    def start(self, taps: Tensor) -> None:
        """Replace the context with a prompt's."""
        self.length = len(taps)
        self._cache.reserve(self.length + self._size)
        self._write_context(taps, 0)

    @torch.no_grad()
    def draft(self, anchor: int) -> Tensor:
        """Fill the block after the context: [block_size, hidden]."""
        self._cache.reserve(self.length + self._size)
        return self._cache.run("draft", self._fill_block, self._size, self.length, anchor)

    @torch.no_grad()
    def offer(self, taps: Tensor) -> None:
        """Write the verified block's rows. They count as context once they are kept."""
        self._cache.run("context", self._write_context, self._size, taps, self.length)

    def keep(self, count: int) -> None:
        self.length += count

    def _write_context(self, taps: Tensor, start: Tensor | int) -> None:
        positions = start + torch.arange(len(taps), device=taps.device)
        pairs = self._drafter.context(taps.to(self._embedding.dtype), positions)
        new = [part for pair in pairs for part in pair]
        self._cache.rows.index_copy_(3, positions, torch.stack(new).unflatten(0, (-1, 2)))

    def _fill_block(self, length: Tensor, anchor: Tensor) -> Tensor:
        drafter, block = self._drafter, Blocks(length, torch.zeros_like(length), anchor)
        slots, rotation = drafter.masked_blocks(block, self._embedding)
        runs = {window: self._runs(block, window) for window in set(drafter.config.windows)}
        no_rows = self._cache.rows[0, :, :, :0].unbind()  # `_attend` brings the context
        for index, window in enumerate(drafter.config.windows):
            attend = functools.partial(self._attend, index)
            slots = drafter.layers[index](slots, rotation, no_rows, runs[window], attend)
        output: Tensor = drafter.norm(slots)
        return output

    def _runs(self, block: Blocks, window: int | None) -> Runs:
        """Training's mask. Its two runs of keys join, as the block follows the context."""
        config = self._drafter.config
        visible = visible_keys(block, config.block_size, 0, window, config.is_causal)
        positions = block.anchors + torch.arange(config.block_size, device=block.anchors.device)
        first = visible.context_start.minimum(block.anchors)
        return Runs(positions, first, block.anchors + visible.block_end)

    def _attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, runs: Runs) -> Tensor:
        mixed = self._cache.attend(layer, query, key, value, runs, query.shape[-1] ** -0.5)
        return mixed.transpose(0, 1)[None]


def _with_fused_rotation(drafter: Drafter) -> Drafter:
    from .fused_rotation import norm_and_rotate

    twin = copy.deepcopy(drafter, {id(weight): weight for weight in drafter.parameters()})
    for layer in twin.layers:
        layer.self_attn.norm_and_rotate = norm_and_rotate
    return twin
