"""Target threads: hidden states for each position of the schedule, computed or kept."""

import logging
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from .._devices import make_current
from .._runtime.channel import Channel
from .._runtime.streams import Mark, SideStream, Span
from .._runtime.trace import Trace
from .known_states import find_known
from .plan import GIB, Plan
from .replica import HiddenStates
from .taps import TapReader

_log = logging.getLogger(__name__)


class Delivery(NamedTuple):
    """An item of the queue. It is queued as soon as its device has been given the work."""

    states: HiddenStates
    arrival: Mark | None = None  # wait for this before reading the states
    work: Span | None = None  # None if they had been kept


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
    """The target threads share `kept`. It needs no lock: a key's writers store equal values."""

    def __init__(
        self, plan: Plan, rank: int, reader: TapReader, kept: dict[int, HiddenStates | None]
    ) -> None:
        self._plan, self._rank, self._reader, self._kept = plan, rank, reader, kept
        self._downloads = SideStream(reader.device)

    def run(self, queue: Channel[Delivery], trace: Trace) -> None:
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
        """Kernels are compiled and tuned on their first call, so that should be of full length."""
        plan = self._plan
        make_current(self._reader.device)
        if self._reader.device.type == "cuda" and plan.steps:
            length = max(plan.target_tokens if self._reader.packs else 0, plan.longest_sample)
            self._reader.read([np.resize(plan.samples[0].ids, length)])

    def deliver(self, positions: list[int]) -> list[Delivery]:
        indices = list(map(self._plan.schedule.sample_at, positions))
        found = {index: Delivery(states) for index in indices if (states := self._kept.get(index))}
        if missing := [index for index in dict.fromkeys(indices) if index not in found]:
            found.update(zip(missing, self._compute(missing), strict=True))
        # A sample that comes twice in one pass is computed once, and counted once.
        return [
            found[index] if indices.index(index) == place else found[index]._replace(work=None)
            for place, index in enumerate(indices)
        ]

    def _compute(self, indices: list[int]) -> list[Delivery]:
        plan, device = self._plan, self._reader.device
        documents = [plan.samples[index].ids for index in indices]
        start = Mark(device)
        results = self._reader.read(documents)
        end, tokens = Mark(device), sum(map(len, documents))
        deliveries = []
        for index, document, parts in zip(indices, documents, results, strict=True):
            wanted = [part.to(plan.drafter_dtype) for part in parts if part is not None]
            copies, arrival = self._downloads.download(wanted)
            work = Span(start, end, len(document) / tokens)
            deliveries.append(Delivery(HiddenStates(*copies), arrival, work))
            if index in self._kept:
                arrival.wait()
                # Not in pinned memory, which is scarce.
                self._kept[index] = HiddenStates(*(list(map(torch.clone, each)) for each in copies))
        return deliveries


def choose_kept(plan: Plan) -> dict[int, HiddenStates | None]:
    """What is known already, and a place for each other sample that fits the budget."""
    known = find_known(plan.samples, with_final=plan.config.labels == "target")
    if known:
        _log.info("The hidden states of %d of %d samples are known", len(known), len(plan.samples))
    return {**_places(plan), **known}


def _places(plan: Plan) -> dict[int, None]:
    """Chosen up front, so that timing plays no part."""
    if not plan.config.keep_gib or plan.schedule.length <= len(plan.samples):
        return {}
    chosen, used = set(), 0
    for index, length in enumerate(plan.samples.lengths):
        size = length * plan.bytes_per_token
        if used + size <= plan.config.keep_gib * GIB:
            chosen.add(index)
            used += size
    _log.info("Keeping %.2f GiB of hidden states for later epochs", used / GIB)
    if len(chosen) < len(plan.samples):
        _log.warning(
            "The target runs again in each epoch for %d of %d samples: --keep-gib %.3g holds all.",
            len(plan.samples) - len(chosen),
            len(plan.samples),
            1.01 * sum(plan.samples.lengths) * plan.bytes_per_token / GIB,
        )
    return dict.fromkeys(chosen)
