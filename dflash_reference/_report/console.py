"""Progress on standard error: a live bar in a terminal, and plain lines in a log."""

import collections
import datetime
import statistics
import sys
import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from .._base.metrics import StepMetrics

_SECONDS_BETWEEN_LINES = 10.0
_RECENT_STEPS = 50


class ProgressDisplay:
    """Shows progress through callbacks for one thread. Rates and loss are recent means."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._recent: collections.deque[StepMetrics] = collections.deque(maxlen=_RECENT_STEPS)
        self._last_line = -_SECONDS_BETWEEN_LINES
        columns = BarColumn(bar_width=None), TextColumn("{task.description}", markup=False)
        self._bar = Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
        self._task = self._bar.add_task(label, total=None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def count(self, done: int, total: int, details: str = "", second_line: str = "") -> None:
        text = f"{self._label} {done}/{total}{details}"
        if self._bar.console.is_interactive:
            text = f"{text}\n{second_line}".rstrip()
            self._bar.update(self._task, completed=done, total=total, description=text)
            self._bar.start()
        elif done == total or time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            print(f"{text}  {second_line}".rstrip(), file=sys.stderr, flush=True)

    def step(self, metrics: StepMetrics) -> None:
        self._recent.append(metrics)
        loss = sum(past.loss for past in self._recent) / len(self._recent)
        durations = [past.tokens / past.tokens_per_second for past in self._recent]
        # The median, so that a step which compiled does not stand for all that follow.
        left = round(statistics.median_low(durations) * (metrics.total_steps - metrics.step))
        rate = sum(past.tokens for past in self._recent) / sum(durations)
        details = f"  loss {loss:.3f} (running mean)  {rate:,.0f} tokens/s"
        details += f"  queue {metrics.queue_fill:.0%}"
        details += f"  {datetime.timedelta(seconds=left)} left"
        stages = self._describe_stages(sum(durations))
        self.count(metrics.step, metrics.total_steps, details, stages)

    def _describe_stages(self, seconds: float) -> str:
        recent, latest = self._recent, self._recent[-1]
        parts = []
        for stage in ("target", "drafter"):
            rates = [(past.tokens, getattr(past, f"{stage}_tokens_per_second")) for past in recent]
            work = sum(tokens / rate for tokens, rate in rates if rate)
            waiting = sum(getattr(past, f"{stage}_wait_seconds") for past in recent) / seconds
            speed = f"{sum(tokens for tokens, _ in rates) / work:,.0f} tokens/s" if work else "kept"
            parts.append(f"{stage} {speed}, waits {waiting:.0%}")
        parts.append(f"bottleneck: {latest.bottleneck}")
        if latest.suggested_split:
            parts.append("try {} target and {} drafter devices".format(*latest.suggested_split))
        return "  ".join(parts)
