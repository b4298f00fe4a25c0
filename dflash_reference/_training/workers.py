"""The two kinds of thread: targets fill the queue, and drafters take optimizer steps."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from .._base.devices import make_current
from .._concurrency.barrier import Barrier
from .._concurrency.ordered_queue import OrderedQueue
from .._concurrency.profiler import Profiler
from .._concurrency.streams import Event, Span
from .._data.token_store import Sample
from .._drafters.masks import TILE
from .._target.model import HiddenStates
from .optimizer import ShardedOptimizer, Update
from .packing import Document, Packer
from .plan import Plan
from .replica import Replica
from .sources import HiddenStateSource, QueueItem


def group_by_tokens(plan: Plan, positions: Iterable[int], limit: int) -> Iterator[list[int]]:
    """Group consecutive samples into at most `limit` tokens. A longer sample stands alone."""
    group: list[int] = []
    tokens = 0
    for position in positions:
        if group and tokens + plan.length_at(position) > limit:
            yield group
            group, tokens = [], 0
        group.append(position)
        tokens += plan.length_at(position)
    if group:
        yield group


def target_passes(plan: Plan) -> Iterator[tuple[int, list[int]]]:
    """Yield each forward pass's thread, which is the least loaded, and its positions."""
    loads = [0] * len(plan.target_devices)
    for positions in group_by_tokens(plan, plan.positions_left(), plan.target_tokens):
        rank = loads.index(min(loads))
        loads[rank] += sum(map(plan.length_at, positions))
        yield rank, positions


@dataclass
class TargetWorker:
    plan: Plan
    rank: int
    source: HiddenStateSource

    def run(self, queue: OrderedQueue[QueueItem], warm: Barrier, trace: Profiler) -> None:
        with trace.target_pass():
            self.warm_up()
        warm.wait()
        for rank, positions in target_passes(self.plan):
            if rank == self.rank:
                for at in positions:
                    queue.reserve(at, self.plan.length_at(at) * self.plan.bytes_per_token)
                with trace.target_pass():
                    items = self.deliver(positions)
                for position, item in zip(positions, items, strict=True):
                    queue.put(position, item)

    def warm_up(self) -> None:
        if self.plan.steps:
            self.source.warm_up()

    def deliver(self, positions: list[int]) -> list[QueueItem]:
        indices = list(map(self.plan.schedule.sample_at, positions))
        distinct = list(dict.fromkeys(indices))
        found = dict(zip(distinct, self.source.read(distinct), strict=True))
        # A sample that comes twice in one pass is read once, and counted once.
        return [
            found[index] if indices.index(index) == place else found[index]._replace(work=None)
            for place, index in enumerate(indices)
        ]


class StepResult(NamedTuple):
    """One drafter thread's results of a step. Its device may still be computing them."""

    update: Update
    whole: Span  # from the end of the step before
    work: list[Span]
    target_work: list[Span]  # that went into this thread's samples


def thread_positions(plan: Plan, step: int) -> list[list[int]]:
    """Split this process's share of the step's batch among its drafter threads."""
    return plan.assign(plan.own_positions(step), len(plan.drafter_devices))


@dataclass
class DrafterWorker:
    plan: Plan
    rank: int
    replica: Replica
    packer: Packer
    optimizer: ShardedOptimizer

    def run(
        self,
        queue: OrderedQueue[QueueItem],
        results: OrderedQueue[StepResult],
        permits: OrderedQueue[None],
        warm: Barrier,
        trace: Profiler,
    ) -> None:
        self.warm_up()
        warm.wait()
        previous = Event(self.replica.device)
        for step in self.plan.steps:
            number = step * len(self.plan.drafter_devices) + self.rank
            await_permit = functools.partial(permits.take, number)
            with trace.drafter_step(step):
                result = self.step(step, queue.take, previous, await_permit)
            results.put(number, result)
            previous = result.whole.end

    def warm_up(self) -> None:
        """Compile every shape bucket by training on made-up samples, and discard the gradients."""
        plan, buckets = self.plan, self.plan.buckets
        make_current(self.replica.device)
        if not buckets.static or not plan.steps:
            return
        final = torch.ones(TILE, plan.drafter.hidden_size, dtype=plan.drafter_dtype)
        taps = final.repeat(1, len(plan.drafter.target_layer_ids))
        finals = [final] if plan.config.labels == "target" else []
        first = plan.samples[0]
        token = first.ids[first.anchor_candidates()[0]]  # which every kind of head has a row for
        for bucket in range(max(len(buckets.context_rows), len(buckets.chunk_blocks))):
            length = buckets.context_rows[bucket % len(buckets.context_rows)]
            blocks = buckets.chunk_blocks[bucket % len(buckets.chunk_blocks)]
            sample = Sample(np.full(length, token), np.ones(length, dtype=bool))
            anchors = np.linspace(0, length - 2, blocks).astype(np.intp)
            states = HiddenStates([taps] * (length // TILE), finals * (length // TILE))
            self.replica.accumulate(self.packer.pack([Document(sample, anchors)]), [states])
        self.replica.zero_sums()
        self.replica.note_all_written().synchronize()

    def step(
        self,
        step: int,
        take: Callable[[int], QueueItem],
        previous: Event,
        before_update: Callable[[], None] = lambda: None,
    ) -> StepResult:
        plan, work, target_work = self.plan, [], []
        own = thread_positions(plan, step)[self.rank]
        for positions in group_by_tokens(plan, own, plan.buckets.context_rows[0]):
            pack = self.packer.pack(list(map(plan.document_at, positions)))
            items = list(map(take, positions))
            for item in items:
                if item.arrival:
                    item.arrival.synchronize()
            work.append(self.replica.accumulate(pack, [item.states for item in items]))
            target_work += [item.work for item in items if item.work]
        learning_rate = plan.learning_rate_at(step)
        before_update()
        update = self.optimizer.step(self.rank, learning_rate)
        whole = Span(previous, Event(self.replica.device))
        return StepResult(update, whole, [*work, update.work], target_work)
