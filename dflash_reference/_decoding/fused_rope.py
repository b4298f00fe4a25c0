"""The norm and rotation of the drafter's heads, in one Triton kernel in place of nine."""

import triton
import triton.language as tl
from torch import Tensor, nn

from .._drafters.rope import Rotation


def norm_and_rotate(norm: nn.RMSNorm, heads: Tensor, rotation: Rotation) -> Tensor:
    """Apply RMSNorm and RoPE, as `Attention.norm_and_rotate` does."""
    by_row = heads.transpose(0, 1).contiguous()
    (rows, count, width), output = by_row.shape, by_row.new_empty(by_row.shape)
    _norm_and_rotate[rows, count](
        by_row,
        norm.weight,
        *rotation,
        output,
        norm.eps,
        width // 2,
        triton.next_power_of_2(width // 2),
    )
    return output.transpose(0, 1)


@triton.jit  # type: ignore[untyped-decorator]
def _norm_and_rotate(
    heads: tl.tensor,
    weight: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    output: tl.tensor,
    epsilon: tl.tensor,
    HALF: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    row, pair = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    at, exists = (row * tl.num_programs(1) + tl.program_id(1)) * 2 * HALF + pair, pair < HALF
    first = tl.load(heads + at, exists, 0.0).to(tl.float32)
    second = tl.load(heads + at + HALF, exists, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(first * first + second * second) / (2 * HALF) + epsilon)
    first *= scale * tl.load(weight + pair, exists)
    second *= scale * tl.load(weight + pair + HALF, exists)
    cos, sin = (
        tl.load(cosines + row * HALF + pair, exists),
        tl.load(sines + row * HALF + pair, exists),
    )
    tl.store(output + at, first * cos - second * sin, exists)
    tl.store(output + at + HALF, second * cos + first * sin, exists)
