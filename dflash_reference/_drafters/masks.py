"""What each slot of a block may attend to.

Keys are the context's rows followed by every block's slots. A slot sees one range of context rows
and one range of its own block, so sliding and full layers share a mask function, and one compiled
graph. A slot always sees itself, so no row is empty, even in a padding block.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from .config import is_layer_causal

TILE = 128


class Blocks(NamedTuple):
    """Where blocks stand in a context of one or more documents. Every field is [blocks]."""

    anchors: Tensor  # rows of the context
    document_starts: Tensor
    anchor_tokens: Tensor


class Visible(NamedTuple):
    """Two half-open ranges of keys for each query row. Every field is [blocks * block_size]."""

    context_start: Tensor
    context_end: Tensor
    block_start: Tensor
    block_end: Tensor


def visible_keys(
    blocks: Blocks,
    block_size: int,
    context_length: int,
    window: int | None,
    is_causal: bool | None = None,
) -> Visible:
    row = torch.arange(len(blocks.anchors) * block_size, device=blocks.anchors.device)
    block, slot = row // block_size, row % block_size
    anchor, oldest = blocks.anchors[block], blocks.document_starts[block]
    block_start = context_length + row - slot
    block_end = block_start + (slot + 1 if is_layer_causal(window, is_causal) else block_size)
    if window is not None:
        oldest = oldest.maximum(anchor + slot - window + 1)
    # The context ends before the anchor: when decoding, the target has not run on it yet.
    return Visible(*(bound.int() for bound in (oldest, anchor, block_start, block_end)))


def mask_function(visible: Visible) -> Callable[..., Tensor]:
    context_start, context_end, block_start, block_end = visible

    def may_attend(_batch: object, _head: object, query: Tensor, key: Tensor) -> Tensor:
        in_context = (key >= context_start[query]) & (key < context_end[query])
        in_own_block = (key >= block_start[query]) & (key < block_end[query])
        return in_context | in_own_block

    return may_attend


def dense_mask(visible: Visible, context_length: int) -> Tensor:
    """Build the mask for SDPA: [queries, context_length + queries]."""
    queries = len(visible.block_start)
    keys = torch.arange(context_length + queries, device=visible.block_start.device)
    return mask_function(visible)(None, None, keys[:queries, None], keys[None, :])


def tiled_mask(visible: Visible, context_length: int) -> BlockMask:
    """Build the mask for flex_attention, tile by tile. Both lengths are whole tiles."""
    queries = len(visible.block_start)
    keys = context_length + queries
    tile_start = torch.arange(0, keys, TILE, device=visible.block_start.device)
    context_start, context_end, block_start, block_end = (at.view(-1, TILE) for at in visible)

    def touched(start: Tensor, end: Tensor) -> Tensor:
        return (start.amin(1, True) < tile_start + TILE) & (end.amax(1, True) > tile_start)

    def covered(start: Tensor, end: Tensor) -> Tensor:
        return (start.amax(1, True) <= tile_start) & (end.amin(1, True) >= tile_start + TILE)

    full = covered(context_start, context_end)
    partial = (touched(context_start, context_end) | touched(block_start, block_end)) & ~full
    return BlockMask(
        (queries, keys),
        *_counts_and_indices(partial),
        *_counts_and_indices(full),
        *_counts_and_indices(partial.T.contiguous()),
        *_counts_and_indices(full.T.contiguous()),
        BLOCK_SIZE=(TILE, TILE),
        mask_mod=mask_function(visible),
    )


def _counts_and_indices(tiles: Tensor) -> tuple[Tensor, Tensor]:
    chosen = tiles[None, None].int()
    indices = chosen.argsort(dim=-1, descending=True, stable=True).int()
    return chosen.sum(-1, dtype=torch.int32), indices
