"""Axes with round ticks, and numbers short enough to label them."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass

_PREFIXES = ((1e15, "P"), (1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"))


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: dict[float, str]
    is_logarithmic: bool = False

    def place(self, value: float) -> float:
        """Map a value to a percentage, from 0 at the low end to 100 at the high one."""
        scale = math.log if self.is_logarithmic else float
        return 100 * (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))


def linear(low: float, high: float) -> Axis:
    """Make a linear axis, with both ends moved out to a tick."""
    if high - low <= 1e-3 * max(abs(high), 1e-3):  # a flat line
        margin = abs(high) / 10 or 1
        low, high = low and low - margin, high + margin
    stride = _round_stride((high - low) / 5)
    first, last = math.floor(low / stride + 1e-9), math.ceil(high / stride - 1e-9)
    ticks = [index * stride for index in range(first, last + 1)]
    if stride < 1:
        decimals = -math.floor(math.log10(stride))
        return Axis(ticks[0], ticks[-1], {tick: f"{tick:.{decimals}f}" for tick in ticks})
    return Axis(ticks[0], ticks[-1], _labelled(ticks))


def logarithmic(low: float, high: float) -> Axis:
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    stride = math.ceil((last - first) / 5)
    ticks = [10.0**power for power in range(first, last + stride, stride)]
    return Axis(ticks[0], ticks[-1], {tick: short(tick) for tick in ticks}, is_logarithmic=True)


def shares() -> Axis:
    return Axis(0, 1, {quarter / 4: f"{quarter / 4:.0%}" for quarter in range(5)})


def steps(last: int) -> Axis:
    stride = max(int(_round_stride(last / 6)), 1)
    return Axis(0, last, _labelled(range(0, last + 1, stride)))


def positions(count: int) -> Axis:
    """Make an axis of block positions, with room for a bar at each."""
    stride = max(int(_round_stride(count / 16)), 1)
    return Axis(0.5, count + 0.5, _labelled([1, *range(stride, count + 1, stride)]))


def short(value: float, digits: int = 3) -> str:
    rounded = float(f"{value:.{digits}g}")
    size, prefix = next((each for each in _PREFIXES if abs(rounded) >= each[0]), (1, ""))
    return f"{rounded / size:.{digits}g}{prefix}"


def _labelled(ticks: Iterable[float]) -> dict[float, str]:
    return {tick: short(tick, digits=5) for tick in ticks}


def _round_stride(least: float) -> float:
    powers = itertools.count(math.floor(math.log10(least)))
    strides = (factor * 10.0**power for power in powers for factor in (1, 2, 5))
    return next(stride for stride in strides if stride >= least * (1 - 1e-9))
