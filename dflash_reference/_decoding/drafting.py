"""The drafter's side of decoding: its cache of the context, and one block after another."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._model.drafter import Drafter
from .._model.masks import Blocks
from .fixed_cache import FixedCache, attend_in_groups


class Drafting:
    def __init__(self, drafter: Drafter, embedding: Tensor, graphs: bool) -> None:
        self._drafter, self._embedding, config = drafter, embedding, drafter.config
        self._cache: FixedCache[Tensor] = FixedCache(
            len(config.layer_types), config.num_key_value_heads, config.head_dim, embedding, graphs
        )
        self.length = 0  # of the context; 0 starts a new one

    @torch.no_grad()
    def draft(self, taps: Tensor, anchor: Tensor) -> Tensor:
        """Append `taps` to the context, and fill the block after it: [block_size, hidden]."""
        size, device = self._drafter.config.block_size, self._embedding.device
        start, taps = self.length, taps.to(self._embedding.dtype)
        self.length += len(taps)
        if len(taps) > size:  # a prompt
            positions = torch.arange(start, self.length - 1, device=device)
            self._write(self._cache.rows(self.length), taps[:-1], positions)
            start, taps = self.length - 1, taps[-1:]
        if self._cache.replays:
            taps = F.pad(taps, (0, 0, 0, size - len(taps)))
        positions = torch.arange(start, start + len(taps), device=device)
        length = positions.new_full((1,), self.length)
        return self._cache.run(self._step, start + len(taps), taps, positions, length, anchor)

    def _step(
        self, rows: Tensor, taps: Tensor, positions: Tensor, length: Tensor, anchor: Tensor
    ) -> Tensor:
        self._write(rows, taps, positions)
        drafter, block = self._drafter, Blocks(length, torch.zeros_like(length), anchor)
        slots, rotation = drafter.masked_blocks(block, self._embedding)
        masks = drafter.layer_masks(block, rows.shape[3], tiled=False)
        for layer, context, mask in zip(drafter.layers, rows, masks, strict=True):
            slots = layer(slots, rotation, context.unbind(), mask, attend_in_groups)
        output: Tensor = drafter.norm(slots)
        return output

    def _write(self, rows: Tensor, taps: Tensor, positions: Tensor) -> None:
        new = [part for pair in self._drafter.context(taps, positions) for part in pair]
        rows.index_copy_(3, positions, torch.stack(new).unflatten(0, (-1, 2)))
