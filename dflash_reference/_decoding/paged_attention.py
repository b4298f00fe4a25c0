"""Causal attention over a paged KV cache, in Triton. One launch serves prefill and decoding."""

import triton
import triton.language as tl
from torch import Tensor

from .paged_cache import PAGE, Tokens

_TILE_ROWS = 64


def paged_attention(
    query: Tensor, cache: Tensor, table: Tensor, tokens: Tokens, scale: float
) -> Tensor:
    """Attend from `query`, [tokens, heads, head_dim], to one layer of a `PagedKVCache`."""
    query = query.contiguous()
    (count, heads, width), key_heads = query.shape, cache.shape[2]
    groups, output = heads // key_heads, query.new_empty(query.shape)
    is_wide = width * query.element_size() > 256  # then shared memory is short
    _attend[count, key_heads](
        *(query, cache, table, output, scale),
        *(tokens.positions, tokens.first_pages, tokens.before, tokens.after),
        KEY_HEADS=key_heads,
        GROUPS=groups,
        WIDTH=width,
        PADDED=max(triton.next_power_of_2(width), 16),
        PAGE_SIZE=PAGE,
        TILE_ROWS=max(triton.next_power_of_2(groups), _TILE_ROWS),
        TILE_KEYS=16 if is_wide else 64,
        num_stages=1 if is_wide else 2,
    )
    return output


@triton.jit  # type: ignore[untyped-decorator]
def _attend(
    query: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    output: tl.tensor,
    scale: tl.tensor,
    positions: tl.tensor,
    first_pages: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    """A tile holds consecutive tokens of one sequence, with the query heads of one key head.

    Each token has a program, so that the grid is static. Only a tile's first one does any work.
    """
    token, key_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if tl.load(before + token) % (TILE_ROWS // GROUPS) == 0:
        count = tl.minimum(tl.load(after + token) + 1, TILE_ROWS // GROUPS).to(tl.int32)
        first = tl.load(positions + token).to(tl.int32)
        pages = table + tl.load(first_pages + token)
        line, column = tl.arange(0, TILE_ROWS), tl.arange(0, PADDED)[None, :]
        head = ((token + line // GROUPS) * KEY_HEADS + key_head) * GROUPS + line % GROUPS
        at = head[:, None] * WIDTH + column
        is_real = (line // GROUPS < count)[:, None] & (column < WIDTH)
        queries, position = tl.load(query + at, is_real, 0.0), first + line // GROUPS

        largest = tl.full([TILE_ROWS], -1e30, tl.float32)
        total, mixed = tl.zeros([TILE_ROWS], tl.float32), tl.zeros([TILE_ROWS, PADDED], tl.float32)
        for start in range(0, first + count, TILE_KEYS):
            key = start + tl.arange(0, TILE_KEYS)
            page = tl.load(pages + key // PAGE_SIZE, key < first + count, 0).to(tl.int64)
            slot = page * PAGE_SIZE + key % PAGE_SIZE
            keys = cache + ((slot * 2 * KEY_HEADS + key_head) * WIDTH)[:, None] + column
            exists = (key < first + count)[:, None] & (column < WIDTH)
            scores = tl.dot(queries, tl.trans(tl.load(keys, exists, 0.0)), input_precision="ieee")
            scores = tl.where(key[None, :] <= position[:, None], scores * scale, float("-inf"))
            raised = tl.maximum(largest, tl.max(scores, 1))
            weights, fade = tl.exp(scores - raised[:, None]), tl.exp(largest - raised)
            values = tl.load(keys + KEY_HEADS * WIDTH, exists, 0.0)
            mixed = tl.dot(
                weights.to(values.dtype), values, mixed * fade[:, None], input_precision="ieee"
            )
            largest, total = raised, total * fade + tl.sum(weights, 1)
        tl.store(output + at, mixed / total[:, None], is_real)
