"""Turns drafter threads' results into metrics, and finds the bottleneck.

A stage is judged by the time that it spent on a step's samples, whenever that was. So a target that
waits at a full queue counts as fast. Only the thread that reads the metrics waits for the devices.
"""

import collections
import math
import statistics
import time
from typing import Any

import torch

from .._base.metrics import StepMetrics
from .._concurrency.ordered_queue import OrderedQueue
from .plan import Plan
from .sources import QueueItem
from .workers import StepResult

_RECENT_STEPS = 20
_WORTH_SUGGESTING = 1.05  # times the present speed


class StepMeter:
    def __init__(
        self, plan: Plan, results: OrderedQueue[StepResult], queue: OrderedQueue[QueueItem]
    ) -> None:
        self._plan, self._results, self._queue = plan, results, queue
        own_batch = math.ceil(plan.schedule.batch_size / plan.launch.size)
        self._balance = Balance(plan.target_devices, plan.drafter_devices, own_batch)
        # A suggestion would count threads as devices.
        self._balance.can_trade &= not any(each.budgets for each in plan.placements.values())
        self._balance.can_trade &= not plan.config.hidden_states  # the target runs elsewhere
        self._started = time.perf_counter()
        self.latest: StepMetrics | None = None

    def read_step(self) -> StepMetrics:
        plan, before, ranks = self._plan, self.latest, len(self._plan.drafter_devices)
        step = before.step if before else plan.steps.start
        each = self._results.take_all(range(step * ranks, (step + 1) * ranks))
        loss, norm = each[0].update.loss_and_gradient_norm()
        if not math.isfinite(loss + norm):
            raise FloatingPointError(
                f"in step {step + 1} the loss is {loss} and the gradient norm {norm}. Remedy: "
                "lower --learning-rate, or check that the target's hidden states are finite"
            )
        seconds = each[0].whole.seconds()
        since_start = time.perf_counter() - self._started
        tokens = sum(map(plan.length_at, plan.schedule.positions(step)))
        target_work = sum(span.seconds() for result in each for span in result.target_work)
        drafter_work = [sum(span.seconds() for span in result.work) for result in each]
        self.latest = StepMetrics(
            step=step + 1,
            total_steps=plan.schedule.steps,
            loss=loss,
            gradient_norm=norm,
            learning_rate=each[0].update.learning_rate,
            tokens=tokens,
            tokens_per_second=tokens / seconds,
            queue_fill=self._queue.fill,
            elapsed_seconds=before.elapsed_seconds + seconds if before else since_start,
            **self._balance.add_step(tokens, seconds, target_work, drafter_work),
        )
        return self.latest


class Balance:
    """Finds the slower stage over recent steps, and a better split of the devices."""

    def __init__(
        self, targets: list[torch.device], drafters: list[torch.device], batch_size: int
    ) -> None:
        self._targets, self._drafters, self._batch_size = len(targets), len(drafters), batch_size
        devices = targets + drafters
        kinds, are_distinct = {device.type for device in devices}, len(set(devices)) == len(devices)
        # Only like for like: a GPU to each thread, or equal shares of the cores.
        self.can_trade = kinds == {"cpu"} or (kinds == {"cuda"} and are_distinct)
        self._recent = collections.deque[tuple[float, float]](maxlen=_RECENT_STEPS)

    def add_step(
        self, tokens: int, seconds: float, target_work: float, drafter_work: list[float]
    ) -> dict[str, Any]:
        """Fields of `StepMetrics`, from all targets' seconds of work and each drafter's."""
        target, drafter = target_work / self._targets, max(drafter_work)
        self._recent.append((target, drafter))
        usual_target, usual_drafter = map(statistics.fmean, zip(*self._recent, strict=True))
        return {
            "target_tokens_per_second": tokens / target if target else None,
            "drafter_tokens_per_second": tokens / drafter,
            "target_wait_seconds": max(seconds - target, 0.0),
            "drafter_wait_seconds": max(seconds - statistics.fmean(drafter_work), 0.0),
            "bottleneck": "target" if usual_target > usual_drafter else "drafter",
            "suggested_split": self._better_split(usual_target, usual_drafter),
        }

    def _better_split(self, target: float, drafter: float) -> tuple[int, int] | None:
        if not self.can_trade:
            return None
        devices = self._targets + self._drafters

        def samples_each(drafters: int) -> int:
            return math.ceil(self._batch_size / drafters)

        def seconds(drafters: int) -> float:
            target_then = target * self._targets / (devices - drafters)
            return max(target_then, drafter * samples_each(drafters) / samples_each(self._drafters))

        best = min(range(1, min(devices - 1, self._batch_size) + 1), key=seconds)
        gains = seconds(self._drafters) >= _WORTH_SUGGESTING * seconds(best)
        return (devices - best, best) if gains else None
