"""A mixture of experts for a few rows, in Triton: at fixed shapes, and reading each expert once."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

_TILE_ROWS = 16
_TILE_COLUMNS = 32
_TILE_BYTES = 256  # of each row, along the matmul's inner dimension


def run_experts(experts: Any, rows: Tensor, chosen: Tensor) -> Tensor:
    """Compute what `layer_ops.run_experts` does."""
    inner = _project(rows.contiguous(), experts.gate_up_proj, chosen, is_first=True)
    return _project(inner, experts.down_proj, chosen, is_first=False)


def _project(inputs: Tensor, weights: Tensor, chosen: Tensor, is_first: bool) -> Tensor:
    (rows, top_k), width = chosen.shape, weights.shape[1] // (2 if is_first else 1)
    output = inputs.new_empty(rows, top_k, width)
    _expert_matmul[triton.cdiv(width, _TILE_COLUMNS), rows * top_k](
        *(inputs, weights, chosen.contiguous(), output, rows, *weights.stride()),
        *(is_first, top_k, triton.next_power_of_2(top_k), weights.shape[2], width),
        *(_TILE_ROWS, _TILE_COLUMNS, _TILE_BYTES // weights.element_size()),
    )
    return output


@triton.jit(do_not_specialize=["rows"])  # type: ignore[untyped-decorator]
def _expert_matmul(
    inputs: tl.tensor,
    weights: tl.tensor,
    chosen: tl.tensor,
    output: tl.tensor,
    rows: tl.tensor,
    expert_stride: tl.tensor,
    column_stride: tl.tensor,
    depth_stride: tl.tensor,
    IS_FIRST: tl.constexpr,
    TOP_K: tl.constexpr,
    PADDED_K: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
) -> None:
    """A slot is one choice of one row. An expert's first slot in a tile of rows works for all."""
    slot, rank = tl.program_id(1), tl.arange(0, PADDED_K)[None, :]
    expert, row = tl.load(chosen + slot), slot // (TOP_K * TILE_ROWS) * TILE_ROWS
    row += tl.arange(0, TILE_ROWS)
    slots = row[:, None] * TOP_K + rank
    matches = tl.load(chosen + slots, (row[:, None] < rows) & (rank < TOP_K), -1) == expert
    own = tl.min(tl.where(matches, slots, rows * TOP_K), 1)
    if tl.min(own) == slot:
        column = tl.program_id(0) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
        is_routed, depth = own[:, None] < rows * TOP_K, tl.arange(0, TILE_DEPTH)
        sources = inputs + (row if IS_FIRST else own)[:, None] * DEPTH + depth[None, :]
        matrix = weights + expert * expert_stride + column * column_stride
        matrix += depth[:, None] * depth_stride
        total = tl.zeros([TILE_ROWS, TILE_COLUMNS], tl.float32)
        up = tl.zeros([TILE_ROWS, TILE_COLUMNS], tl.float32)
        for start in range(0, DEPTH, TILE_DEPTH):
            values = tl.load(sources + start, is_routed & (start + depth[None, :] < DEPTH), 0.0)
            tile = matrix + start * depth_stride
            exists = (start + depth[:, None] < DEPTH) & (column < WIDTH)
            total = tl.dot(values, tl.load(tile, exists, 0.0), total, input_precision="ieee")
            if IS_FIRST:
                tile += WIDTH * column_stride
                up = tl.dot(values, tl.load(tile, exists, 0.0), up, input_precision="ieee")
        if IS_FIRST:
            total *= tl.sigmoid(total) * up
        tl.store(output + own[:, None] * WIDTH + column, total, is_routed & (column < WIDTH))
