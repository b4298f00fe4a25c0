"""Target threads: hidden states for each position of the schedule, computed or kept."""

import logging
from typing import NamedTuple

import torch
from torch import Tensor

from .._devices import make_current
from .._runtime.channel import Channel
from .._target import Target
from .plan import GIB, Plan

_log = logging.getLogger(__name__)


class HiddenStates(NamedTuple):
    """One sample's, in host memory."""

    taps: Tensor  # [S, taps * hidden]
    final: Tensor | None  # [S, hidden], for soft labels


class HiddenStateSource:
    """Shared by the target threads. It needs no lock: a key's writers store equal values."""

    def __init__(self, plan: Plan, queue: Channel[HiddenStates]) -> None:
        self._plan, self._queue = plan, queue
        self._kept: dict[int, HiddenStates] = {}
        self._to_keep = _choose_kept(plan)

    def feed(self, target: Target, rank: int) -> None:
        """Produce every Nth position, for N target threads."""
        plan = self._plan
        make_current(target.device)
        for position in range(rank, plan.schedule.length, len(plan.target_devices)):
            index = plan.schedule.sample_at(position)
            self._queue.reserve(position, len(plan.samples[index]) * plan.bytes_per_token)
            self._queue.put(position, self._kept.get(index) or self._compute(target, index))

    def _compute(self, target: Target, index: int) -> HiddenStates:
        plan = self._plan
        ids = torch.from_numpy(plan.samples[index].ids).long()
        taps, final = target.hidden_states(ids, plan.drafter.target_layer_ids)
        states = HiddenStates(
            taps.to("cpu", plan.drafter_dtype),
            final.to("cpu", plan.drafter_dtype) if plan.config.labels == "target" else None,
        )
        if index in self._to_keep:
            self._kept[index] = states
        return states


def _choose_kept(plan: Plan) -> set[int]:
    """The samples that fit the budget, chosen up front so that timing plays no part."""
    if not plan.config.keep_gib or plan.schedule.length <= len(plan.samples):
        return set()
    chosen, used = set(), 0
    for index, sample in enumerate(plan.samples):
        size = len(sample) * plan.bytes_per_token
        if used + size <= plan.config.keep_gib * GIB:
            chosen.add(index)
            used += size
    _log.info("Keeping %.2f GiB of hidden states for later epochs", used / GIB)
    if len(chosen) < len(plan.samples):
        _log.warning(
            "The target runs again in each epoch for %d of %d samples: --keep-gib %.3g holds all.",
            len(plan.samples) - len(chosen),
            len(plan.samples),
            1.01 * sum(map(len, plan.samples)) * plan.bytes_per_token / GIB,
        )
    return chosen
