"""The table: which figures make each row, and printing a row as soon as they are known."""

import json
import operator
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from table import print_head, print_row


class Row(NamedTuple):
    title: str
    figures: Sequence[str]
    formula: Callable[..., float] = operator.truediv
    spec: str = ".2f"


def step_rows(shape: str, peers: Sequence[str], architectures: Sequence[str]) -> list[Row]:
    def ratio(title: str, figure: str, over: str, under: str) -> Row:
        return Row(title, [f"{shape} step, {each}: {figure}" for each in (over, under)])

    step, memory = f"Drafter step at the {shape} shape", f"Peak memory at the {shape} shape"
    rows = [ratio(f"{step}: speed over {peer}", "seconds", peer, "ours") for peer in peers]
    rows += [ratio(f"{memory}, over {peer}", "peak GiB", "ours", peer) for peer in peers]
    rows += [
        ratio(f"{step}: {kind} over dflash", "seconds", kind, "ours") for kind in architectures
    ]
    for setting in ("--fp8 off", "--fp8 head"):
        title = f"{step} with `{setting}`: speed over"
        rows += [ratio(f"{title} {peer}", "seconds", peer, setting) for peer in peers]
    return rows


def run_rows(name: str, title: str, reference: str | None = None) -> list[Row]:
    """Return a whole run's acceptance length, and the ratios of another run to it."""
    acceptance, rate = "acceptance length", "tokens/s"
    rows = [Row(f"Acceptance length {title}", [f"{name}: {acceptance}"], float, ".3f")]
    for figure in (acceptance, rate) if reference else ():
        figures = [f"{reference}: {figure}", f"{name}: {figure}"]
        rows.append(Row(f"The defaults' {figure} over that {title}", figures, spec=".3f"))
    return rows


TRAIN = [
    Row("`train`: tokens/s over the baseline", ["train: tokens/s", "baseline train: tokens/s"]),
    Row("From the command to the first step, cold: seconds", ["cold start: seconds"], float, ".0f"),
    Row("From the command to the first step, warm: seconds", ["warm start: seconds"], float, ".0f"),
]
REGENERATE = Row(
    "`regenerate`: tokens/s over the baseline",
    ["regenerate: tokens/s", "baseline regenerate: tokens/s"],
    spec=".1f",
)
# The GIL is held for no longer than the thin step takes, nor than its threads use a core.
INTERPRETER = Row(
    "Share of one interpreter that the reference recipe's eight threads need, at most",
    [
        *("thin step: seconds", "thin step: CPU seconds", "thin step: samples of a drafter thread"),
        "reference step, ours: seconds",
    ],
    lambda wall, processor, samples, full: min(wall, processor) / (samples * full),
    ".0%",
)
THREADS = Row(
    "Two target and three drafter threads on small models: share of what the stages allow",
    [
        *("small target alone: seconds", "small drafter alone: seconds"),
        "small models on five threads: seconds",
    ],
    lambda target, drafter, threaded: (target + drafter) / threaded,  # they share the card
    ".0%",
)
DECODING = [
    Row(
        "Plain decoding step of the hybrid, over the time to read its weights",
        ["hybrid step: reads of the weights"],
        float,
    ),
    Row("Its draft-and-verify round, in plain steps", ["hybrid round: plain steps"], float),
]


class Table:
    """Collects figures from any thread, and keeps them in a file. `_lock` guards the output."""

    def __init__(self, file: Path) -> None:
        self.rows: list[Row] = []
        self._file, self._started, self._lock = file, time.monotonic(), threading.RLock()
        self._figures: dict[str, float] = {}

    def note(self, text: str) -> None:
        with self._lock:
            print(f"{time.monotonic() - self._started:4.0f} s  {text}", flush=True)

    def record(self, name: str, value: float) -> None:
        with self._lock:
            self._figures[name] = value
            self._file.write_text(json.dumps(self._figures, indent=1))
            self.note(f"{name} {value:,.{0 if value >= 100 else 3}f}")
            for row in self.rows:
                if name in row.figures:
                    self._print_if_known(row)

    def print_whole(self, title: str) -> None:
        print_head(title, "Measure", "Result")
        for row in self.rows:
            self._print_if_known(row)

    def _print_if_known(self, row: Row) -> None:
        if self._figures.keys() >= set(row.figures):
            value = row.formula(*(self._figures[name] for name in row.figures))
            print_row(row.title, format(value, row.spec))
