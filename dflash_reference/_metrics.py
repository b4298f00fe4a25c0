"""The figures that training and evaluation report, and the run folder that holds them."""

import dataclasses
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TextIO

from ._errors import InputError

FORMAT_VERSION = 1
METRICS_FILE, DRAFTER_FOLDER, TRACE_FILE = "metrics.jsonl", "drafter", "trace.json"


@dataclass(frozen=True, kw_only=True)
class StepMetrics:
    """One optimizer step. The fields up to `tokens` depend on the seed, the others on timing."""

    step: int  # from 1
    total_steps: int
    loss: float
    gradient_norm: float  # before clipping
    learning_rate: float
    tokens: int  # in this step's samples, prompts included
    tokens_per_second: float
    queue_fill: float  # from 0 to 1
    elapsed_seconds: float
    # What each stage would do if it never waited. None: all its hidden states had been kept.
    target_tokens_per_second: float | None = None
    drafter_tokens_per_second: float | None = None
    # The part of the step's time that a thread of that stage did not need, on average.
    target_wait_seconds: float = 0.0
    drafter_wait_seconds: float = 0.0
    # Over recent steps: the slower stage, and the numbers of target and drafter devices to try.
    bottleneck: Literal["target", "drafter"] | None = None
    suggested_split: tuple[int, int] | None = None


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    acceptance_length: float  # tokens that a verification pass yields, over all prompts
    speedup: float  # speculative over plain tokens per second, prefill included
    identical: float  # the share of outputs equal to plain greedy
    prompts: int
    new_tokens: int
    verification_passes: int


def check_unused(out: Path) -> None:
    """Refuse a folder that holds an earlier run's results."""
    metrics = out / METRICS_FILE
    if os.path.lexists(out / DRAFTER_FOLDER) or (
        os.path.isfile(metrics) and metrics.stat().st_size
    ):
        raise InputError(f"{out} already holds a run: choose another --out, or delete it")


def open_metrics(out: Path) -> TextIO:
    try:
        out.mkdir(parents=True, exist_ok=True)
        return (out / METRICS_FILE).open("a", encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write to --out {out}: {error.strerror}") from None


def write_metrics(file: TextIO, metrics: StepMetrics) -> None:
    row = {**dataclasses.asdict(metrics), "format_version": FORMAT_VERSION}
    print(json.dumps(row), file=file, flush=True)
