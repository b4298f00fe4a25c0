"""Drafter threads' reports to metrics. Only the thread that reads them waits for the devices."""

import math
import time

from .._metrics import StepMetrics
from .._runtime.channel import Channel
from .balance import Balance
from .drafter_worker import Report
from .plan import Plan
from .target_worker import Delivery


class Meter:
    def __init__(self, plan: Plan, reports: Channel[Report], queue: Channel[Delivery]) -> None:
        self._plan, self._reports, self._queue = plan, reports, queue
        own_batch = math.ceil(plan.schedule.batch_size / plan.launch.size)
        self._balance = Balance(plan.target_devices, plan.drafter_devices, own_batch)
        self._started = time.perf_counter()
        self.latest: StepMetrics | None = None

    def read_step(self) -> StepMetrics:
        plan, before, ranks = self._plan, self.latest, len(self._plan.drafter_devices)
        step = before.step if before else plan.steps.start
        each = self._reports.take_all(range(step * ranks, (step + 1) * ranks))
        loss, norm = each[0].update.loss_and_gradient_norm()
        if not math.isfinite(loss + norm):
            raise FloatingPointError(
                f"in step {step + 1} the loss is {loss} and the gradient norm {norm}. Remedy: "
                "lower --learning-rate, or check that the target's hidden states are finite"
            )
        seconds = each[0].whole.seconds()
        elapsed = (
            before.elapsed_seconds + seconds if before else time.perf_counter() - self._started
        )
        tokens = sum(map(plan.length_at, plan.schedule.positions(step)))
        self.latest = StepMetrics(
            step=step + 1,
            total_steps=plan.schedule.steps,
            loss=loss,
            gradient_norm=norm,
            learning_rate=each[0].update.learning_rate,
            tokens=tokens,
            tokens_per_second=tokens / seconds,
            queue_fill=self._queue.fill,
            elapsed_seconds=elapsed,
            **self._balance.add_step(
                tokens,
                seconds,
                sum(span.seconds() for report in each for span in report.target_work),
                [sum(span.seconds() for span in report.work) for report in each],
            ),
        )
        return self.latest
