"""The two kinds of thread: targets fill the queue, and drafters take optimizer steps."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from .._base.devices import make_current
from .._concurrency.ordered_queue import OrderedQueue
from .._concurrency.profiler import Profiler
from .._concurrency.streams import Event, Span
from .._data.token_store import Sample
from .._drafters.masks import TILE
from .._target.model import HiddenStates
from .optimizer import ShardedOptimizer, Update, learning_rate_at
from .packing import Document, Packer
from .plan import Plan
from .replica import Replica
from .sources import HiddenStateSource, QueueItem


def target_passes(plan: Plan) -> Iterator[tuple[int, list[int]]]:
    """Each pass's thread and positions. A pass goes to the thread with the fewest tokens so far."""
    loads = [0] * len(plan.target_devices)
    for positions, tokens in _fill_passes(plan):
        rank = loads.index(min(loads))
        loads[rank] += tokens
        yield rank, positions


def _fill_passes(plan: Plan) -> Iterator[tuple[list[int], int]]:
    positions: list[int] = []
    tokens = 0
    for position in plan.positions_left():
        if positions and tokens + plan.length_at(position) > plan.target_tokens:
            yield positions, tokens
            positions, tokens = [], 0
        positions.append(position)
        tokens += plan.length_at(position)
    if positions:
        yield positions, tokens


class TargetWorker:
    def __init__(self, plan: Plan, rank: int, source: HiddenStateSource) -> None:
        self._plan, self._rank, self._source = plan, rank, source

    def run(self, queue: OrderedQueue[QueueItem], trace: Profiler) -> None:
        plan = self._plan
        with trace.target_pass():
            self.warm_up()
        for rank, positions in target_passes(plan):
            if rank == self._rank:
                for position in positions:
                    queue.reserve(position, plan.length_at(position) * plan.bytes_per_token)
                with trace.target_pass():
                    deliveries = self.deliver(positions)
                for position, delivery in zip(positions, deliveries, strict=True):
                    queue.put(position, delivery)

    def warm_up(self) -> None:
        if self._plan.steps:
            self._source.warm_up()

    def deliver(self, positions: list[int]) -> list[QueueItem]:
        indices = list(map(self._plan.schedule.sample_at, positions))
        distinct = list(dict.fromkeys(indices))
        found = dict(zip(distinct, self._source.read(distinct), strict=True))
        # A sample that comes twice in one pass is read once, and counted once.
        return [
            found[index] if indices.index(index) == place else found[index]._replace(work=None)
            for place, index in enumerate(indices)
        ]


class StepResult(NamedTuple):
    """One thread's step. Its device may not have got this far yet."""

    update: Update
    whole: Span  # from the end of the step before
    work: list[Span]
    target_work: list[Span]  # that went into this thread's samples


def thread_positions(plan: Plan, step: int) -> list[list[int]]:
    """Each thread's positions."""
    return plan.assign(plan.own_positions(step), len(plan.drafter_devices))


def split_into_packs(plan: Plan, positions: list[int]) -> list[list[int]]:
    packs: list[list[int]] = []
    room = 0
    for position in positions:
        length = plan.length_at(position)
        if length > room:
            packs.append([])
            room = plan.buckets.context_rows[0]
        packs[-1].append(position)
        room -= length
    return packs


class DrafterWorker:
    def __init__(
        self, plan: Plan, rank: int, replica: Replica, packer: Packer, optimizer: ShardedOptimizer
    ) -> None:
        self._plan, self._rank, self._replica = plan, rank, replica
        self._packer, self._optimizer = packer, optimizer

    def run(
        self,
        queue: OrderedQueue[QueueItem],
        reports: OrderedQueue[StepResult],
        permits: OrderedQueue[None],
        trace: Profiler,
    ) -> None:
        plan = self._plan
        self.warm_up()
        previous = Event(self._replica.device)
        for step in plan.steps:
            number = step * len(plan.drafter_devices) + self._rank
            with trace.drafter_step(step):
                report = self.step(
                    step, queue.take, previous, functools.partial(permits.take, number)
                )
            reports.put(number, report)
            previous = report.whole.end

    def warm_up(self) -> None:
        """Train on made-up samples of every shape, and throw the gradients away."""
        plan, buckets = self._plan, self._plan.buckets
        make_current(self._replica.device)
        if not buckets.static or not plan.steps:
            return
        final = torch.ones(TILE, plan.drafter.hidden_size, dtype=plan.drafter_dtype)
        taps, soft = (
            final.repeat(1, len(plan.drafter.target_layer_ids)),
            plan.config.labels == "target",
        )
        first = plan.samples[0]
        token = first.ids[first.anchor_candidates()[0]]  # which every kind of head has a row for
        for bucket in range(max(len(buckets.context_rows), len(buckets.chunk_blocks))):
            length = buckets.context_rows[bucket % len(buckets.context_rows)]
            blocks = buckets.chunk_blocks[bucket % len(buckets.chunk_blocks)]
            sample = Sample(np.full(length, token), np.ones(length, dtype=bool))
            anchors = np.linspace(0, length - 2, blocks).astype(np.intp)
            states = HiddenStates(
                [taps] * (length // TILE), [final] * (length // TILE) if soft else ()
            )
            self._replica.accumulate(self._packer.pack([Document(sample, anchors)]), [states])
        self._replica.reset()
        Event(self._replica.device).synchronize()

    def step(
        self,
        step: int,
        take: Callable[[int], QueueItem],
        previous: Event,
        before_update: Callable[[], None] = lambda: None,
    ) -> StepResult:
        plan, schedule = self._plan, self._plan.schedule
        work, target_work = [], []
        for positions in split_into_packs(plan, thread_positions(plan, step)[self._rank]):
            samples = list(map(plan.sample_at, positions))
            pack = self._packer.pack(
                [
                    Document(sample, schedule.anchors_at(position, sample, plan.anchors))
                    for position, sample in zip(positions, samples, strict=True)
                ]
            )
            deliveries = list(map(take, positions))
            for delivery in deliveries:
                if delivery.arrival:
                    delivery.arrival.synchronize()
            work.append(self._replica.accumulate(pack, [each.states for each in deliveries]))
            target_work += [each.work for each in deliveries if each.work]
        learning_rate = learning_rate_at(step, schedule.steps, plan.learning_rate)
        before_update()
        update = self._optimizer.step(self._rank, learning_rate)
        whole = Span(previous, Event(self._replica.device))
        return StepResult(update, whole, [*work, update.work], target_work)
