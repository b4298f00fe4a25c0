"""The drafter's side of decoding: its cache of the context, and one block after another."""

import functools

import torch
from torch import Tensor

from .._model.drafter import Drafter
from .._model.masks import Blocks, visible_keys
from .fixed_cache import FixedCache, Runs


class Drafting:
    """A block's keys and values follow the context's, until more context overwrites them."""

    def __init__(self, drafter: Drafter, embedding: Tensor, replays: bool) -> None:
        self._drafter, self._embedding, config = drafter, embedding, drafter.config
        self._cache: FixedCache[Tensor] = FixedCache(
            len(config.layer_types), config.num_key_value_heads, config.head_dim, embedding, replays
        )
        self.length = 0  # of the context; 0 starts a new one

    @torch.no_grad()
    def draft(self, taps: Tensor, anchor: int) -> Tensor:
        """Append `taps` to the context, and fill the block after it: [block_size, hidden]."""
        size = self._drafter.config.block_size
        start, taps = self.length, taps.to(self._embedding.dtype)
        self.length += len(taps)
        self._cache.reserve(self.length + size)
        if len(taps) > size:  # a prompt
            self._write_context(taps[:-1], start)
            start, taps = self.length - 1, taps[-1:]
        return self._cache.run(self._step, size, taps, start, self.length, anchor)

    def _write_context(self, taps: Tensor, start: Tensor | int) -> None:
        positions = start + torch.arange(len(taps), device=taps.device)
        new = [part for pair in self._drafter.context(taps, positions) for part in pair]
        self._cache.rows.index_copy_(3, positions, torch.stack(new).unflatten(0, (-1, 2)))

    def _step(self, taps: Tensor, start: Tensor, length: Tensor, anchor: Tensor) -> Tensor:
        self._write_context(taps, start)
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
