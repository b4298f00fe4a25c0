"""Drafter threads: which samples each takes, and its part of every optimizer step."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from .._data.samples import Sample
from .._devices import make_current
from .._model.masks import TILE
from .._runtime.channel import Channel
from .._runtime.streams import Mark, Span
from .._runtime.trace import Trace
from .optimizer import ShardedOptimizer, Update, learning_rate_at
from .packing import Document, Packer
from .plan import Plan
from .replica import HiddenStates, Replica
from .target_worker import Delivery


class Report(NamedTuple):
    """One thread's step. Its device may not have got this far yet."""

    update: Update
    whole: Span  # from the end of the step before
    work: list[Span]
    target_work: list[Span]  # that went into this thread's samples


def share_out(plan: Plan, step: int) -> list[list[int]]:
    """Each thread's positions."""
    return plan.deal(plan.own_positions(step), len(plan.drafter_devices))


def split_into_packs(plan: Plan, positions: list[int]) -> list[list[int]]:
    packs: list[list[int]] = []
    room = 0
    for position in positions:
        length = plan.length_at(position)
        if length > room:
            packs.append([])
            room = plan.shapes.context_rows[0]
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
        queue: Channel[Delivery],
        reports: Channel[Report],
        permits: Channel[None],
        trace: Trace,
    ) -> None:
        plan = self._plan
        self.warm_up()
        previous = Mark(self._replica.device)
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
        plan, shapes = self._plan, self._plan.shapes
        make_current(self._replica.device)
        if not shapes.fixed or not plan.steps:
            return
        final = torch.ones(TILE, plan.drafter.hidden_size, dtype=plan.drafter_dtype)
        taps, soft = (
            final.repeat(1, len(plan.drafter.target_layer_ids)),
            plan.config.labels == "target",
        )
        first = plan.samples[0]
        token = first.ids[first.anchor_candidates()[0]]  # which every kind of head has a row for
        for rung in range(max(len(shapes.context_rows), len(shapes.chunk_blocks))):
            length = shapes.context_rows[rung % len(shapes.context_rows)]
            blocks = shapes.chunk_blocks[rung % len(shapes.chunk_blocks)]
            sample = Sample(np.full(length, token), np.ones(length, dtype=bool))
            anchors = np.linspace(0, length - 2, blocks).astype(np.intp)
            states = HiddenStates(
                [taps] * (length // TILE), [final] * (length // TILE) if soft else ()
            )
            self._replica.accumulate(self._packer.pack([Document(sample, anchors)]), [states])
        self._replica.reset()
        Mark(self._replica.device).wait()

    def step(
        self,
        step: int,
        take: Callable[[int], Delivery],
        previous: Mark,
        before_update: Callable[[], None] = lambda: None,
    ) -> Report:
        plan, schedule = self._plan, self._plan.schedule
        work, target_work = [], []
        for positions in split_into_packs(plan, share_out(plan, step)[self._rank]):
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
                    delivery.arrival.wait()
            work.append(self._replica.accumulate(pack, [each.states for each in deliveries]))
            target_work += [each.work for each in deliveries if each.work]
        learning_rate = learning_rate_at(step, schedule.steps, plan.learning_rate)
        before_update()
        update = self._optimizer.step(self._rank, learning_rate)
        whole = Span(previous, Mark(self._replica.device))
        return Report(update, whole, [*work, update.work], target_work)
