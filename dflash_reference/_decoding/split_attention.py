"""Attention for a few rows over many keys, in Triton.

SDPA's kernels split the keys among a GPU's processors only for a single row, so a block's attention
would take ten times as long as a plain step's. This one also reads its bounds on the device, so one
CUDA graph serves every length.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE_ROWS = 64
_MOST_SPLITS = 16


def split_attention(
    query: Tensor, cache: Tensor, first: Tensor, end: Tensor, scale: float
) -> Tensor:
    """Attend to ranges of keys, as `kv_cache.attend_to_ranges` does."""
    (heads, rows, width), key_heads = query.shape, cache.shape[1]
    groups = heads // key_heads
    tiles = triton.cdiv(rows * groups, _TILE_ROWS)
    splits = _MOST_SPLITS if tiles <= 4 else 1  # a prompt has enough tiles of its own
    parts = query.new_empty(splits, rows, heads, width, dtype=torch.float32)
    log_sums, output = parts.new_empty(splits, rows, heads), query.new_empty(rows, heads, width)
    sizes = {"WIDTH": width, "PADDED": max(triton.next_power_of_2(width), 16), "SPLITS": splits}
    is_wide = width * query.element_size() > 256  # then shared memory is short
    _attend_to_part[tiles, key_heads, splits](
        *(query, cache[0], cache[1], first, end, parts, log_sums, scale, rows),
        *(*query.stride(), cache.stride(1), heads, groups, _TILE_ROWS, 16 if is_wide else 64),
        **sizes,
        num_stages=1 if is_wide else 2,
    )
    _merge_parts[(rows * heads,)](parts, log_sums, output, rows * heads, **sizes)
    return output


@triton.jit(do_not_specialize=["rows"])  # type: ignore[untyped-decorator]
def _attend_to_part(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    firsts: tl.tensor,
    ends: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    head_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    cache_stride: tl.tensor,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """The query heads that share a key head share a tile, so that keys are read once."""
    key_head, split = tl.program_id(1).to(tl.int64), tl.program_id(2)
    line = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    is_real, column = line < rows * GROUPS, tl.arange(0, PADDED)[None, :]
    row, head = tl.minimum(line // GROUPS, rows - 1), key_head * GROUPS + line % GROUPS
    first, end = tl.load(firsts + row).to(tl.int32), tl.load(ends + row).to(tl.int32)
    at = (head * head_stride + row * row_stride)[:, None] + column * column_stride
    queries = tl.load(query + at, column < WIDTH, 0.0)

    low, high = tl.min(first), tl.max(end)
    share = tl.cdiv(high - low, SPLITS * TILE_KEYS) * TILE_KEYS
    low += split * share
    # Finite, so that a row which sees none of this part gets weight 0 and no NaN.
    largest = tl.full([TILE_ROWS], -1e30, tl.float32)
    total, mixed = tl.zeros([TILE_ROWS], tl.float32), tl.zeros([TILE_ROWS, PADDED], tl.float32)
    for start in range(low, tl.minimum(low + share, high), TILE_KEYS):
        key = start + tl.arange(0, TILE_KEYS)
        place = key_head * cache_stride + key[:, None] * WIDTH + column
        exists = (key[:, None] < high) & (column < WIDTH)
        scores = tl.dot(
            queries, tl.trans(tl.load(keys + place, exists, 0.0)), input_precision="ieee"
        )
        sees = (key[None, :] >= first[:, None]) & (key[None, :] < end[:, None])
        scores = tl.where(sees, scores * scale, float("-inf"))
        raised = tl.maximum(largest, tl.max(scores, 1))
        weights, fade = tl.exp(scores - raised[:, None]), tl.exp(largest - raised)
        tile = tl.load(values + place, exists, 0.0)
        mixed = tl.dot(weights.to(tile.dtype), tile, mixed * fade[:, None], input_precision="ieee")
        largest, total = raised, total * fade + tl.sum(weights, 1)

    total, slot = tl.maximum(total, 1e-30), (split * rows + row) * HEADS + head
    tl.store(log_sums + slot, largest + tl.log(total), is_real)
    is_stored = is_real[:, None] & (column < WIDTH)
    tl.store(parts + slot[:, None] * WIDTH + column, mixed / total[:, None], is_stored)


@triton.jit(do_not_specialize=["lines"])  # type: ignore[untyped-decorator]
def _merge_parts(
    parts: tl.tensor,
    log_sums: tl.tensor,
    output: tl.tensor,
    lines: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    line, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    slot = tl.arange(0, SPLITS) * lines + line
    logs = tl.load(log_sums + slot)
    weights = tl.exp(logs - tl.max(logs))
    each = tl.load(parts + slot[:, None] * WIDTH + column[None, :], column[None, :] < WIDTH, 0.0)
    merged = tl.sum(each * weights[:, None], 0) / tl.sum(weights)
    tl.store(output + line * WIDTH + column, merged, column < WIDTH)
