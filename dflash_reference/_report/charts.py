"""What each chart shows. Coordinates are percentages, so that a chart fits any width."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .._base.metrics import Decoded
from . import axes
from .axes import Axis
from .history import RATES, Curve, History, Point

_MOST_DOTS = 40
_WIDEST_LINEAR_RATIO = 12  # beyond it, the slowest rate would lie on the axis


class Line(NamedTuple):
    style: str
    label: str
    path: str
    dots: list[tuple[float, float]]


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    caption: str
    x: Axis | None = None  # None: there is nothing to draw, and the caption says why
    y: Axis | None = None
    x_title: str = "Step"
    lines: Sequence[Line] = ()
    band: str = ""
    bars: Sequence[float] = ()


def by_position(decoded: Decoded) -> Chart:
    title, shares = "Acceptance by block position", decoded.acceptance_by_position
    if not decoded.passes:
        return Chart("positions", title, "No draft was verified: no answer has a second token.")
    caption = (
        "The share of verification passes that kept the draft at each position. A draft is kept "
        "only if all before it are, so the bars add up to the acceptance length less 1."
    )
    x = axes.positions(len(shares))
    return Chart("positions", title, caption, x, axes.shares(), "Position", bars=shares)


def of_training(history: History) -> list[Chart]:
    if not history.rows:
        return []
    x = axes.steps(history.last_step)
    return [chart(history, x) for chart in (_loss, _validation, _throughput, _queue)]


def _loss(history: History, x: Axis) -> Chart:
    curve = history.curves["loss"]
    if not (points := curve.points):
        return Chart("loss", "Loss", "No step recorded a loss.")
    # One wild step must not flatten the curve, so the band's highest peaks may leave the chart.
    peaks = sorted(point.high for point in points)
    top = max(peaks[len(peaks) * 19 // 20], *(point.mean for point in points))
    y = axes.linear(min(point.low for point in points), top)
    caption = f"Over each step's batch, weighted by position in the block.{_on_band(curve)}"
    if peaks[-1] > y.high:
        caption += f" It is cut off at the top, and reaches {axes.short(peaks[-1])}."
    return _with_band("loss", "Loss", caption, curve, x, y)


def _validation(history: History, x: Axis) -> Chart:
    title = "Acceptance length in validation"
    if not (points := history.curves["acceptance_length"].points):
        return Chart("validation", title, "No step was validated.")
    means = [point.mean for point in points]
    y = axes.linear(min(1, *means), max(1.1, *means))
    caption = "Tokens for each verification pass, on held-out prompts. At 1, no draft is accepted."
    line = _line("accepted", title, [points], x, y)
    return Chart("validation", title, caption, x, y, lines=[line])


def _throughput(history: History, x: Axis) -> Chart:
    title = "Throughput, in tokens per second"
    kinds = ("first", "Whole run"), ("target", "Target alone"), ("drafter", "Drafter alone")
    every = {kind: history.curves[name] for kind, name in zip(kinds, RATES, strict=True)}
    if not (curves := {kind: curve for kind, curve in every.items() if curve.points}):
        return Chart("throughput", title, "No step recorded a rate.")
    values = [point.mean for curve in curves.values() for point in curve.points]
    means = [curve.mean for curve in curves.values()]
    caption = "A stage alone is what it would do if it never waited."
    if max(means) > _WIDEST_LINEAR_RATIO * min(means):
        y = axes.logarithmic(min(values), max(values))
        caption += " The axis is logarithmic."
    else:
        y = axes.linear(0, max(values))
    if absent := [label.lower() for (_, label), curve in every.items() if not curve.points]:
        caption += f" No rate was recorded for the {' or the '.join(absent)}."
    elif history.curves["target_tokens_per_second"].count < history.rows:
        caption += " The target has no rate in steps whose hidden states had all been kept."
    for stage, count in history.bottlenecks.most_common(1):
        share = count / history.bottlenecks.total()
        caption += f" The {stage} was the slower stage in {share:.0%} of the steps."
    lines = [_line(*kind, curve.stretches, x, y) for kind, curve in curves.items()]
    return Chart("throughput", title, caption, x, y, lines=lines)


def _queue(history: History, x: Axis) -> Chart:
    curve, y = history.curves["queue_fill"], axes.shares()
    if not curve.points:
        return Chart("queue", "Queue fill", "No step recorded the queue's fill.")
    caption = (
        "Hidden states on their way to the drafter. When the queue is empty the drafter waits, "
        f"and when it is full the target does.{_on_band(curve)}"
    )
    return _with_band("queue", "Queue fill", caption, curve, x, y)


def _on_band(curve: Curve) -> str:
    text = f" The line is the mean of every {curve.width:,} steps, and the band is their range."
    return text if curve.width > 1 else ""


def _line(style: str, label: str, stretches: list[list[Point]], x: Axis, y: Axis) -> Line:
    runs = [[_place(point.step, point.mean, x, y) for point in each] for each in stretches]
    is_sparse = sum(map(len, runs)) <= _MOST_DOTS
    dots = [dot for run in runs if is_sparse or len(run) == 1 for dot in run]
    return Line(style, label, "".join(map(_path, runs)), dots)


def _with_band(name: str, title: str, caption: str, curve: Curve, x: Axis, y: Axis) -> Chart:
    """Chart a curve's means as a line, and their range as a band."""
    outlines = (
        [(point.step, point.high) for point in each] + [(one.step, one.low) for one in each[::-1]]
        for each in (curve.stretches if curve.width > 1 else ())
    )
    band = "".join(_path(_place(*corner, x, y) for corner in each) + "Z" for each in outlines)
    line = _line("first", title, curve.stretches, x, y)
    return Chart(name, title, caption, x, y, lines=[line], band=band)


def _place(step: float, value: float, x: Axis, y: Axis) -> tuple[float, float]:
    """Return a point's coordinates, clamped: far outside the chart, browsers draw nothing."""
    return round(x.place(step), 2), round(min(max(100 - y.place(value), -100), 200), 2)


def _path(corners: Iterable[tuple[float, float]]) -> str:
    return "M" + " ".join(f"{x:g},{y:g}" for x, y in corners)
