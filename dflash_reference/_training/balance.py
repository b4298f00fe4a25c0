"""Which stage holds a run back.

A stage is judged by the time that it spent on a step's samples, whenever that was. So a target that
waits at a full queue counts as fast, however few tokens it delivered meanwhile.
"""

import collections
import math
import statistics
from typing import Any

import torch

_RECENT_STEPS = 20
_WORTH_SUGGESTING = 1.05  # times the present speed


class Balance:
    def __init__(
        self,
        target_devices: list[torch.device],
        drafter_devices: list[torch.device],
        batch_size: int,
    ) -> None:
        self._targets, self._drafters = len(target_devices), len(drafter_devices)
        self._batch_size = batch_size
        devices = target_devices + drafter_devices
        kinds = {device.type for device in devices}
        # Only like for like: a GPU to each thread, or equal shares of the cores.
        self._can_trade = kinds == {"cpu"} or (
            kinds == {"cuda"} and len(set(devices)) == len(devices)
        )
        self._recent: collections.deque[tuple[float, float]] = collections.deque(
            maxlen=_RECENT_STEPS
        )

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
        if not self._can_trade:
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
