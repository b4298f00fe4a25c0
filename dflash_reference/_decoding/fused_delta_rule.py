"""A GatedDeltaNet layer between its projections, in two Triton kernels that need no tuning."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from .layer_ops import L2_EPSILON

_TILE_VALUES = 8  # a tile of the state then fits one warp's registers


def prepare_steps(layer: Any, inputs: Tensor, gates: Tensor, steps: Tensor) -> None:
    """Compute what `layer_ops.prepare_steps` does."""
    (heads, rows, width), key_dim, value_dim = steps.shape, layer.head_k_dim, layer.head_v_dim
    _prepare_steps[rows, heads](
        *(inputs, layer.conv1d.weight.contiguous(), gates, layer.A_log, layer.dt_bias, steps),
        *(steps.stride(0) // width, key_dim**-0.5, L2_EPSILON, layer.conv_kernel_size),
        *(heads, layer.num_k_heads, key_dim, value_dim, width),
        triton.next_power_of_2(max(key_dim, value_dim)),
    )


def delta_rule(steps: Tensor, states: Tensor, output: Tensor | None, commit: bool) -> None:
    """Compute what `layer_ops.delta_rule` does."""
    (heads, rows, width), (_, value_dim, key_dim) = steps.shape, states.shape
    _delta_rule[heads, triton.cdiv(value_dim, _TILE_VALUES)](
        *(steps, states, output, rows, steps.stride(0) // width, commit),
        *(key_dim, value_dim, width, triton.next_power_of_2(key_dim), _TILE_VALUES),
        num_warps=1,
    )


@triton.jit  # type: ignore[untyped-decorator]
def _convolve(
    inputs: tl.tensor,
    kernel: tl.tensor,
    channel: tl.tensor,
    exists: tl.tensor,
    CHANNELS: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros(channel.shape, tl.float32)
    for lag in tl.static_range(SPAN):
        values = tl.load(inputs + lag * CHANNELS + channel, exists, 0.0).to(tl.float32)
        total += values * tl.load(kernel + channel * SPAN + lag, exists, 0.0).to(tl.float32)
    return total * tl.sigmoid(total)


@triton.jit(do_not_specialize=["capacity"])  # type: ignore[untyped-decorator]
def _prepare_steps(
    inputs: tl.tensor,
    kernel: tl.tensor,
    gates: tl.tensor,
    log_rates: tl.tensor,
    rate_biases: tl.tensor,
    steps: tl.tensor,
    capacity: tl.tensor,
    scale: tl.tensor,
    epsilon: tl.tensor,
    SPAN: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    STEP: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    row, head, column = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, PADDED)
    in_key, in_value, window = column < KEY_DIM, column < VALUE_DIM, inputs + row * CHANNELS
    channel = head // (HEADS // KEY_HEADS) * KEY_DIM + column
    query = _convolve(window, kernel, channel, in_key, CHANNELS, SPAN)
    key = _convolve(window, kernel, KEY_HEADS * KEY_DIM + channel, in_key, CHANNELS, SPAN)
    channel = 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + column
    value = _convolve(window, kernel, channel, in_value, CHANNELS, SPAN)

    beta = tl.sigmoid(tl.load(gates + row * 2 * HEADS + head).to(tl.float32))
    rate = tl.load(gates + (row * 2 + 1) * HEADS + head).to(tl.float32)
    rate += tl.load(rate_biases + head).to(tl.float32)
    softplus = tl.maximum(rate, 0.0) + tl.log(1 + tl.exp(-tl.abs(rate)))
    decay = tl.exp(-tl.exp(tl.load(log_rates + head).to(tl.float32)) * softplus)

    step = steps + (head.to(tl.int64) * capacity + row) * STEP
    tl.store(step + column, query * (scale * tl.rsqrt(tl.sum(query * query) + epsilon)), in_key)
    tl.store(step + KEY_DIM + column, key * tl.rsqrt(tl.sum(key * key) + epsilon), in_key)
    tl.store(step + 2 * KEY_DIM + column, value, in_value)
    tl.store(step + 2 * KEY_DIM + VALUE_DIM, decay)
    tl.store(step + 2 * KEY_DIM + VALUE_DIM + 1, beta)


@triton.jit(do_not_specialize=["rows", "capacity"])  # type: ignore[untyped-decorator]
def _delta_rule(
    steps: tl.tensor,
    states: tl.tensor,
    output: tl.tensor,
    rows: tl.tensor,
    capacity: tl.tensor,
    COMMIT: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    STEP: tl.constexpr,
    PADDED: tl.constexpr,
    TILE_VALUES: tl.constexpr,
) -> None:
    """Each line of a state evolves by itself, so tiles of lines run side by side."""
    head, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    line = tl.program_id(1) * TILE_VALUES + tl.arange(0, TILE_VALUES)
    in_key, in_value = column < KEY_DIM, line < VALUE_DIM
    place = states + (head * VALUE_DIM + line[:, None]) * KEY_DIM + column[None, :]
    exists, step = in_value[:, None] & in_key[None, :], steps + head * capacity * STEP
    state, at = tl.load(place, exists, 0.0), head * VALUE_DIM
    for _ in range(rows):
        query = tl.load(step + column, in_key, 0.0)[None, :]
        key = tl.load(step + KEY_DIM + column, in_key, 0.0)[None, :]
        value = tl.load(step + 2 * KEY_DIM + line, in_value, 0.0)
        state *= tl.load(step + 2 * KEY_DIM + VALUE_DIM)
        beta = tl.load(step + 2 * KEY_DIM + VALUE_DIM + 1)
        state += (beta * (value - tl.sum(state * key, 1)))[:, None] * key
        if output is not None:
            tl.store(output + at + line, tl.sum(state * query, 1), in_value)
        step, at = step + STEP, at + tl.num_programs(0) * VALUE_DIM
    if COMMIT:
        tl.store(place, state, exists)
