"""`metrics.jsonl` of any length, reduced to a few hundred points for each curve as it is read."""

import codecs
import collections
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from .._base.heartbeat import beat

RATES = ("tokens_per_second", "target_tokens_per_second", "drafter_tokens_per_second")
_CURVES = ("loss", "queue_fill", "acceptance_length", *RATES)
_MOST_POINTS = 300
_LONGEST_LINE = 2**16
_LARGEST = 1e18  # so that no sum overflows


@dataclass(slots=True)
class Point:
    """The range and weighted mean of a value over neighbouring steps."""

    first: int
    last: int
    low: float
    high: float
    total: float
    weight: float

    @property
    def step(self) -> float:
        return (self.first + self.last) / 2

    @property
    def mean(self) -> float:
        return self.total / self.weight

    def absorb(self, other: "Point") -> None:
        # This runs five times for each row, where `min` and `max` would double the time.
        if other.first < self.first:
            self.first = other.first
        if other.last > self.last:
            self.last = other.last
        if other.low < self.low:
            self.low = other.low
        if other.high > self.high:
            self.high = other.high
        self.total += other.total
        self.weight += other.weight


class Curve:
    """A downsampled series. Each point covers `width` steps, which doubles when points abound."""

    def __init__(self) -> None:
        self.width, self.count = 1, 0
        self.unusable = 0  # values that were there, but no finite number
        self._points: dict[int, Point] = {}

    def add(self, step: int, value: float, weight: float) -> None:
        self.count += 1
        self._place(Point(step, step, value, value, value * weight, weight))
        while len(self._points) > _MOST_POINTS:
            points, self._points, self.width = self._points, {}, 2 * self.width
            for point in points.values():
                self._place(point)

    def _place(self, point: Point) -> None:
        there = self._points.setdefault((point.first - 1) // self.width, point)
        if there is not point:
            there.absorb(point)

    @property
    def points(self) -> list[Point]:
        return [self._points[key] for key in sorted(self._points)]

    @property
    def stretches(self) -> list[list[Point]]:
        """The points, split where steps had no value."""
        stretches: list[list[Point]] = []
        for key in sorted(self._points):
            if key - 1 not in self._points:
                stretches.append([])
            stretches[-1].append(self._points[key])
        return stretches

    @property
    def mean(self) -> float:
        points = self._points.values()
        return sum(point.total for point in points) / sum(point.weight for point in points)


class History:
    def __init__(self, path: Path | None) -> None:
        self.curves = {name: Curve() for name in _CURVES}
        self.bottlenecks: collections.Counter[str] = collections.Counter()
        self.rows = self.last_step = 0
        self.total_steps = self.tokens = self.seconds = 0.0
        self.notes: list[str] = []  # on what is absent
        if path is None:
            self.notes.append("No metrics.jsonl came with this drafter, so there are no curves.")
            return
        try:
            with path.open("rb") as file:
                skipped = sum(not self._add(line) for line in _lines(file))
        except OSError as error:
            self.notes.append(f"Cannot read {path}: {error.strerror or error}.")
            return
        if not self.rows:
            self.notes.append(f"{path.name} holds no steps, so there are no curves.")
        elif self.rows < self.last_step:
            self.notes.append(f"{path.name} has {self.rows:,} of {self.last_step:,} steps.")
        if skipped:
            self.notes.append(f"Lines of {path.name} that are cut off or damaged: {skipped:,}.")
        self.notes += [
            f"Steps whose {name} is not a finite number, and is left out: {curve.unusable:,}."
            for name, curve in self.curves.items()
            if curve.unusable
        ]

    def _add(self, line: bytes) -> bool:
        """Add a line to the curves, and return whether it was a step's."""
        try:
            row = json.loads(line.decode())
            step = row["step"]
        except (ValueError, KeyError, TypeError, RecursionError):
            return False
        if type(step) is not int or not 0 < step < _LARGEST:
            return False
        self.rows += 1
        if self.rows % 1000 == 0:
            beat()
        tokens = _number(row.get("tokens")) or 0
        self.tokens += tokens
        if step >= self.last_step:
            self.last_step = step
            self.total_steps = _number(row.get("total_steps")) or self.total_steps
            self.seconds = _number(row.get("elapsed_seconds")) or self.seconds
        if row.get("bottleneck") in ("target", "drafter"):
            self.bottlenecks[row["bottleneck"]] += 1
        for name, curve in self.curves.items():
            if (value := _number(row.get(name))) is None:
                curve.unusable += row.get(name) is not None
            elif name not in RATES:
                curve.add(step, value, 1)
            elif value > 1 / _LARGEST:  # weighted by time, so that the mean is tokens over seconds
                curve.add(step, value, max(tokens, 1) / value)
        return True


def _number(value: Any) -> float | None:
    return value if type(value) in (float, int) and abs(value) < _LARGEST else None


def _lines(file: BinaryIO) -> Iterator[bytes]:
    """Yield each line, truncated if very long, such as the zeros that a power cut leaves."""
    is_start = True
    while piece := file.readline(_LONGEST_LINE):
        if is_start and (line := piece.removeprefix(codecs.BOM_UTF8).strip()):
            yield line
        is_start = piece.endswith(b"\n")
