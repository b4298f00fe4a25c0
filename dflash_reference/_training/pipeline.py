"""Wires target threads, the queue and drafter threads together."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .._data.tokenize import token_mask
from .._devices import make_current
from .._metrics import StepMetrics
from .._model.drafter import FrozenEnds, initial_weights
from .._runtime.channel import Channel
from .._runtime.threads import Crew
from .._target import Target
from .compiled import LayerRunner
from .optimizer import ShardedOptimizer, learning_rate_at
from .plan import Plan
from .replica import Replica
from .target_worker import HiddenStates, HiddenStateSource


class Pipeline:
    """Which thread handles which sample follows from the schedule, never from who is free."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._targets = _load_targets(plan)
        self._layers = LayerRunner(plan)
        weights = initial_weights(plan.drafter, plan.config.seed)
        ends, head_row_of_token = _training_head(plan, self._targets[0].ends)
        ends_on = {
            device: ends.to(device, plan.drafter_dtype) for device in set(plan.drafter_devices)
        }
        self._replicas = [
            Replica(plan, weights, ends_on[device], head_row_of_token, self._layers)
            for device in plan.drafter_devices
        ]
        self._optimizer = ShardedOptimizer(self._replicas, weights)
        self._queue: Channel[HiddenStates] = Channel(plan.queue_bytes)
        self._reports: Channel[StepMetrics] = Channel()

    def run(self, on_step: Callable[[StepMetrics], None]) -> dict[str, Tensor]:
        """Train, calling `on_step` in this thread. Return the master weights."""
        source = HiddenStateSource(self._plan, self._queue)
        with (
            self._layers.compiler_settings(),
            _share_cores(self._plan),
            Crew(self._wake_all) as crew,
        ):
            for rank, target in enumerate(self._targets):
                crew.start(f"target-{rank}", functools.partial(source.feed, target, rank))
            for rank in range(len(self._replicas)):
                crew.start(f"drafter-{rank}", functools.partial(self._train_replica, rank))
            for step in range(self._plan.schedule.steps):
                on_step(self._reports.take(step))
        return self._optimizer.master_weights

    def _train_replica(self, rank: int) -> None:
        plan, schedule, replica = self._plan, self._plan.schedule, self._replicas[rank]
        make_current(replica.device)
        started = previous = time.perf_counter()
        for step in range(schedule.steps):
            positions = schedule.positions(step)
            for position in positions[rank :: len(self._replicas)]:
                replica.accumulate(position, self._queue.take(position))
            learning_rate = learning_rate_at(step, schedule.steps, plan.learning_rate)
            update = self._optimizer.step(rank, learning_rate)
            if rank == 0:
                now = time.perf_counter()
                tokens = sum(len(plan.samples[schedule.sample_at(at)]) for at in positions)
                metrics = StepMetrics(
                    step=step + 1,
                    total_steps=schedule.steps,
                    **update._asdict(),
                    tokens=tokens,
                    tokens_per_second=tokens / (now - previous),
                    queue_fill=self._queue.fill,
                    elapsed_seconds=now - started,
                )
                self._reports.put(step, metrics)
                previous = now

    def _wake_all(self) -> None:
        self._queue.close()
        self._reports.close()
        self._optimizer.abort()


def _load_targets(plan: Plan) -> list[Target]:
    """One copy of the weights for each device. Loading changes globals, so it is done in turn."""
    first_on: dict[torch.device, Target] = {}
    targets = []
    for device in plan.target_devices:
        if device in first_on:
            targets.append(first_on[device].twin())
        else:
            # Kernels are tuned on their first call, so that should be of a real length.
            with torch.cuda.device(device if device.type == "cuda" else -1):
                first_on[device] = plan.target.load(device, plan.target_dtype, plan.longest_sample)
            targets.append(first_on[device])
    return targets


def _training_head(plan: Plan, ends: FrozenEnds) -> tuple[FrozenEnds, Tensor]:
    """The head that the loss uses, and each token's row in it."""
    if plan.config.vocabulary == "full":
        return ends, torch.arange(plan.drafter.vocab_size)
    seen = torch.from_numpy(token_mask(plan.samples, plan.drafter.vocab_size, answers_only=True))
    return ends.with_head_rows(seen.nonzero()[:, 0]), seen.cumsum(0) - 1


@contextlib.contextmanager
def _share_cores(plan: Plan) -> Iterator[None]:
    """Each thread gets its own pool for CPU kernels, so together they must not exceed the cores."""
    before = torch.get_num_threads()
    torch.set_num_threads(max(before // len(plan.target_devices + plan.drafter_devices), 1))
    try:
        yield
    finally:
        torch.set_num_threads(before)
