"""Triton kernels for DFlash 2's training step. Each reads its large inputs once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE_ROWS, _TILE_COLUMNS = 16, 64
_LANES, _BAG_COLUMNS = 2048, 1024


def convolution_gradients(
    by_output: Tensor, slots: Tensor, base: Tensor, dynamic: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Differentiate `convolution.convolve` by each of its contiguous arguments."""
    kernel, groups, group = base.shape
    padded = triton.next_power_of_2(group)
    tile_groups = max(_TILE_COLUMNS // padded, 1)
    grid = triton.cdiv(groups, tile_groups), triton.cdiv(len(slots), _TILE_ROWS)
    by_slots, by_dynamic = torch.empty_like(slots), torch.empty_like(dynamic)
    by_base = base.new_empty(grid[1], *base.shape, dtype=torch.float32)  # for each tile of rows
    _convolution_gradients[grid](
        *(by_output, slots, base, dynamic, by_slots, by_base, by_dynamic, len(slots)),
        *(dynamic.shape[1], kernel, groups, group, _TILE_ROWS, tile_groups, padded),
        num_warps=1,  # with more, the sums over rows go through shared memory, at half the speed
    )
    return by_slots, by_base.sum(0).to(base.dtype), by_dynamic


@triton.jit  # type: ignore[untyped-decorator]
def _convolution_gradients(
    by_output: tl.tensor,
    slots: tl.tensor,
    base: tl.tensor,
    dynamic: tl.tensor,
    by_slots: tl.tensor,
    by_base: tl.tensor,
    by_dynamic: tl.tensor,
    rows: tl.tensor,
    BLOCK: tl.constexpr,
    KERNEL: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = GROUPS * GROUP
    # With rows in the middle, a warp reads along a row.
    tile = tl.program_id(1).to(tl.int64)
    row = tile * TILE_ROWS + tl.arange(0, TILE_ROWS)[None, :, None]
    group = tl.program_id(0) * TILE_GROUPS + tl.arange(0, TILE_GROUPS)[:, None, None]
    member = tl.arange(0, PADDED_GROUP)[None, None, :]
    column, is_column = group * GROUP + member, (group < GROUPS) & (member < GROUP)
    at, exists = row * WIDTH + column, (row < rows) & is_column
    term, has_term = row * KERNEL * GROUPS + group, (row < rows) & (group < GROUPS)
    slot = (row % BLOCK).to(tl.int32)

    own = tl.load(by_output + at, exists, 0.0).to(tl.float32)
    total = tl.zeros_like(own)
    for back in tl.static_range(KERNEL):
        earlier = tl.load(slots + at - back * WIDTH, exists & (slot >= back), 0.0)
        product = own * earlier.to(tl.float32)
        tl.store(by_dynamic + term + back * GROUPS, tl.sum(product, 2, keep_dims=True), has_term)
        sums = by_base + (tile * KERNEL + back) * WIDTH + column
        tl.store(sums, tl.sum(product, 1, keep_dims=True), is_column)

        in_block = slot + back < BLOCK
        later = tl.load(by_output + at + back * WIDTH, exists & in_block, 0.0)
        varying = tl.load(dynamic + term + back * (KERNEL + 1) * GROUPS, has_term & in_block, 0.0)
        fixed = tl.load(base + back * WIDTH + column, is_column, 0.0)
        total += (fixed.to(tl.float32) + varying.to(tl.float32)) * later.to(tl.float32)
    tl.store(by_slots + at, total, exists)


def add_weighted_rows(total: Tensor, table: Tensor, rows: Tensor, weights: Tensor) -> None:
    """Add to each row of `total` its `rows` of `table`, times their `weights`."""
    grid = len(total), triton.cdiv(total.shape[1], _BAG_COLUMNS)
    strides = *total.stride(), *table.stride()
    _add_weighted_rows[grid](
        *(total, table, rows.contiguous(), weights.contiguous()),
        *(*strides, total.shape[1], rows.shape[1], _BAG_COLUMNS),
    )


@triton.jit  # type: ignore[untyped-decorator]
def _add_weighted_rows(
    total: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    weights: tl.tensor,
    total_row_stride: tl.tensor,
    total_column_stride: tl.tensor,
    table_row_stride: tl.tensor,
    table_column_stride: tl.tensor,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total += row * total_row_stride + column * total_column_stride
    table += column * table_column_stride
    sums = tl.load(total, column < WIDTH).to(tl.float32)
    for member in tl.range(COUNT, loop_unroll_factor=8):
        at = row * COUNT + member
        part = tl.load(table + tl.load(rows + at) * table_row_stride, column < WIDTH)
        sums += tl.load(weights + at).to(tl.float32) * part.to(tl.float32)
    tl.store(total, sums, column < WIDTH)


def top_k(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Compute what `selector.top_k` does, in one kernel. A row needs k logits above -inf."""
    rows, columns = logits.shape
    if columns < _LANES or k > 64:
        return logits.topk(min(k, columns), sorted=False)
    values, found = logits.new_empty(rows, k), logits.new_empty(rows, k, dtype=torch.int64)
    depth = triton.next_power_of_2(triton.cdiv(columns, _LANES))
    sizes = columns, k, triton.next_power_of_2(k), _LANES, depth
    _top_k[(rows,)](logits.contiguous(), values, found, *sizes, num_warps=4)
    return values, found


@triton.jit  # type: ignore[untyped-decorator]
def _top_k(
    logits: tl.tensor,
    values: tl.tensor,
    found: tl.tensor,
    COLUMNS: tl.constexpr,
    K: tl.constexpr,
    PADDED_K: tl.constexpr,
    LANES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A lane is every LANES-th column. The K largest lie in the K lanes with the largest maxima."""
    row, lane, rank = tl.program_id(0).to(tl.int64), tl.arange(0, LANES), tl.arange(0, PADDED_K)
    logits += row * COLUMNS
    maxima = tl.full([LANES], -float("inf"), tl.float32)
    for start in tl.range(0, COLUMNS, LANES, loop_unroll_factor=4):
        part = tl.load(logits + start + lane, start + lane < COLUMNS, -float("inf"))
        maxima = tl.maximum(maxima, part.to(tl.float32))
    lanes = _largest(maxima, lane, K, PADDED_K)

    place = tl.arange(0, PADDED_K * DEPTH)
    members = tl.reshape(lanes[:, None] + tl.arange(0, DEPTH) * LANES, [PADDED_K * DEPTH])
    exists = (members < COLUMNS) & (place < K * DEPTH)
    chosen = _largest(tl.load(logits + members, exists, -float("inf")), members, K, PADDED_K)
    chosen = tl.minimum(chosen, COLUMNS - 1)  # a row of NaN chooses nothing
    tl.store(values + row * K + rank, tl.load(logits + chosen), rank < K)
    tl.store(found + row * K + rank, chosen, rank < K)


@triton.jit  # type: ignore[untyped-decorator]
def _largest(
    values: tl.tensor, names: tl.tensor, K: tl.constexpr, PADDED_K: tl.constexpr
) -> tl.tensor:
    """Return the names of the K largest values. The lowest name wins a tie."""
    values, chosen = values.to(tl.float32), tl.zeros([PADDED_K], tl.int32)
    for rank in range(K):
        name = tl.min(tl.where(values >= tl.max(values), names, 2**30))
        values = tl.where(names == name, -float("inf"), values)
        chosen = tl.where(tl.arange(0, PADDED_K) == rank, name, chosen)
    return chosen
