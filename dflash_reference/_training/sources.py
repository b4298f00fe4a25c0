"""Sources of hidden states. Each target thread reads from one of its own."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch

from .._base.devices import GIB, make_current
from .._concurrency.streams import Event, SideStream, Span
from .._data.token_store import TokenStore
from .._decoding.answering import AnswerWithStates
from .._target.graphed_taps import GraphedTapReader, PassLimits, can_graph_passes
from .._target.model import HiddenStates, Target
from .._target.taps import Fuse, TapReader, make_fuser
from .plan import Plan

_log = logging.getLogger(__name__)


class QueueItem(NamedTuple):
    """One sample's hidden states. They are queued as soon as the device has been given the work."""

    states: HiddenStates
    arrival: Event | None = None  # wait for this before reading the states
    work: Span | None = None  # None if they had been kept


class HiddenStateSource(Protocol):
    def warm_up(self) -> None:
        """Do the one-time work. The thread that reads calls this first."""

    def read(self, indices: list[int]) -> list[QueueItem]:
        """Get the states of these distinct samples of the token store, in the drafter's dtype."""


OpenSources = Callable[[Plan, Mapping[torch.device, Target]], Sequence[HiddenStateSource]]


class LiveTarget:
    """Runs the target in this process."""

    def __init__(self, plan: Plan, reader: TapReader) -> None:
        self._plan, self._reader, self._downloads = plan, reader, SideStream(reader.device)

    def warm_up(self) -> None:
        plan = self._plan
        make_current(self._reader.device)
        if self._reader.device.type == "cuda":  # kernels are tuned for their first call's length
            length = plan.longest_pass if self._reader.packs else plan.longest_sample
            ids, longest = np.resize(plan.samples[0].ids, length), plan.longest_sample
            self._reader.read(np.split(ids, range(longest, length, longest)))

    def read(self, indices: list[int]) -> list[QueueItem]:
        plan, device = self._plan, self._reader.device
        documents = [plan.samples[index].ids for index in indices]
        start = Event(device)
        results = self._reader.read(documents)
        end, tokens = Event(device), sum(map(len, documents))
        wanted = [
            part.to(plan.drafter_dtype) for each in results for part in each if part is not None
        ]
        copies, arrival = self._downloads.download(wanted)
        count = len(copies) // len(documents)
        return [
            QueueItem(
                HiddenStates(*copies[at * count : (at + 1) * count]),
                arrival,
                Span(start, end, len(document) / tokens),
            )
            for at, document in enumerate(documents)
        ]


@dataclass(frozen=True)
class InMemory:
    """Serves states from host memory, and asks `fallback` for the others.

    Threads share `kept`, where None reserves a place. It needs no lock: writers store equal values.
    """

    kept: dict[int, HiddenStates | None]
    fallback: HiddenStateSource

    def warm_up(self) -> None:
        self.fallback.warm_up()

    def read(self, indices: list[int]) -> list[QueueItem]:
        found = {index: QueueItem(states) for index in indices if (states := self.kept.get(index))}
        missing = [index for index in indices if index not in found]
        computed = self.fallback.read(missing) if missing else []
        for index, item in zip(missing, computed, strict=True):
            found[index] = item
            if index in self.kept:
                if item.arrival:
                    item.arrival.synchronize()
                # Not in pinned memory, which is scarce.
                self.kept[index] = HiddenStates(*(list(map(torch.clone, m)) for m in item.states))
        return [found[index] for index in indices]


def live_sources(
    plan: Plan, targets: Mapping[torch.device, Target], known: Sequence[AnswerWithStates] = ()
) -> list[HiddenStateSource]:
    """Open the live target behind a cache in memory, which starts with the `known` answers."""
    fuse = make_fuser() if plan.compile_target else None
    readers = [_open_reader(plan, targets[device], fuse) for device in plan.target_devices]
    if shortcoming := readers[0].shortcoming:
        _log.warning("The target is slow: %s. --keep-gib spares it later epochs.", shortcoming)
    return with_memory(plan, [LiveTarget(plan, reader) for reader in readers], known)


def _open_reader(plan: Plan, target: Target, fuse: Fuse | None) -> TapReader:
    arguments = target, plan.drafter.target_layer_ids, plan.config.labels == "target", fuse
    if not plan.target_graphs:
        return TapReader(*arguments)
    if not can_graph_passes(target):
        _log.info("The target runs without CUDA graphs, which need packing and flash attention")
        return TapReader(*arguments)
    usual = plan.longest_pass * len(plan.samples) // sum(plan.samples.lengths)
    # Each empty document costs attention a little, so rare passes of short ones are split.
    limits = PassLimits(plan.longest_pass, plan.longest_sample, documents=2 * usual + 4)
    return GraphedTapReader(*arguments, limits=limits)


def with_memory(
    plan: Plan, sources: Sequence[HiddenStateSource], known: Sequence[AnswerWithStates] = ()
) -> list[HiddenStateSource]:
    """Put sources behind the cache of --keep-gib."""
    soft = plan.config.labels == "target"
    kept = {**_reserve_places(plan), **_known_states(known, plan.samples, soft)}
    return [InMemory(kept, source) for source in sources]


def _known_states(
    answers: Sequence[AnswerWithStates], samples: TokenStore, with_final: bool
) -> dict[int, HiddenStates]:
    """Find the samples whose states are known. Text may come back as other tokens."""
    by_prompt, found = {tuple(each.prompt): each for each in answers}, {}
    for index, sample in enumerate(samples if by_prompt else ()):
        ids = sample.ids.tolist()
        known = by_prompt.get(tuple(ids[: sample.supervised.argmax()]))
        if known and known.states and ids == (known.prompt + known.ids)[: len(ids)]:
            (taps,), (final,) = known.states
            found[index] = HiddenStates([taps[: len(ids)]], [final[: len(ids)]] * with_final)
    if found:
        _log.info("The hidden states of %d of %d samples are known", len(found), len(samples))
    return found


def _reserve_places(plan: Plan) -> dict[int, None]:
    """Choose the samples that fit --keep-gib, up front, so that timing plays no part."""
    if not plan.config.keep_gib or not plan.schedule.has_repeats:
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
