"""RMSNorm with a gate or RoPE after it, in one Triton kernel in place of seven to fifteen."""

import triton
import triton.language as tl
from torch import Tensor

from .._drafters.rope import Rotation


def rms_norm(
    heads: Tensor,
    weight: Tensor,
    eps: float,
    offset: float = 0.0,
    gate: Tensor | None = None,
    rotation: Rotation | None = None,
) -> Tensor:
    """Compute what `layer_ops.rms_norm` does."""
    lines, padded = heads.flatten(0, -2), triton.next_power_of_2(len(weight))
    output = (heads if gate is None else gate).new_empty(heads.shape)
    cos, sin = rotation or (None, None)
    turns = (0, 0, 0, 0) if cos is None else (heads.shape[1], cos.shape[1], *cos.stride())
    _rms_norm[(len(lines),)](
        *(lines, weight, None if gate is None else gate.contiguous(), cos, sin, output),
        *(eps, offset, *lines.stride(), *turns, len(weight), padded),
        num_warps=min(max(padded // 256, 1), 16),
    )
    return output


@triton.jit  # type: ignore[untyped-decorator]
def _rms_norm(
    lines: tl.tensor,
    weight: tl.tensor,
    gates: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    output: tl.tensor,
    epsilon: tl.tensor,
    offset: tl.tensor,
    line_stride: tl.tensor,
    column_stride: tl.tensor,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    turn_row_stride: tl.tensor,
    turn_pair_stride: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    line, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    source, exists = lines + line * line_stride, column < WIDTH
    values = tl.load(source + column * column_stride, exists, 0.0).to(tl.float32)
    factors = offset + tl.load(weight + column, exists, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values) / WIDTH + epsilon)
    values *= factors
    if gates is not None:
        gate = tl.load(gates + line * WIDTH + column, exists, 0.0).to(tl.float32)
        values *= gate * tl.sigmoid(gate)
    if cosines is not None:
        turns, partner = column < 2 * PAIRS, (column + PAIRS) % (2 * PAIRS)
        others = tl.load(source + partner * column_stride).to(tl.float32)
        others *= offset + tl.load(weight + partner).to(tl.float32)
        at = line // HEADS * turn_row_stride + column % PAIRS * turn_pair_stride
        cos = tl.load(cosines + at, turns, 1.0).to(tl.float32)
        sin = tl.load(sines + at, turns, 0.0).to(tl.float32)
        values = values * cos + tl.where(column < PAIRS, -others, others) * sin
    tl.store(output + line * WIDTH + column, values * scale, exists)
