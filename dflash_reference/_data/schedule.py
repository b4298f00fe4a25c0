"""What is trained when: a pure function of the seed, so every thread can work it out alone."""

import functools
import math
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from .token_store import Sample

_ORDER, _ANCHORS = 0, 1  # independent random streams


@dataclass(frozen=True)
class Schedule:
    """Maps each of a run's `length` positions to a sample, with a new shuffle for each epoch."""

    sample_count: int
    length: int
    batch_size: int
    seed: int

    @property
    def steps(self) -> int:
        return math.ceil(self.length / self.batch_size)

    def positions(self, step: int) -> range:
        return range(step * self.batch_size, min((step + 1) * self.batch_size, self.length))

    def sample_at(self, position: int) -> int:
        epoch, offset = divmod(position, self.sample_count)
        return int(_shuffle(self.seed, epoch, self.sample_count)[offset])

    def anchors_at(self, position: int, sample: Sample, limit: int) -> npt.NDArray[np.intp]:
        """Draw up to `limit` anchors. Sorted, they make more of the mask's tiles full or empty."""
        candidates = sample.anchor_candidates()
        random = np.random.default_rng([self.seed, _ANCHORS, position])
        return np.sort(random.choice(candidates, min(limit, len(candidates)), replace=False))


@functools.lru_cache(maxsize=4)
def _shuffle(seed: int, epoch: int, count: int) -> npt.NDArray[np.int64]:
    return np.random.default_rng([seed, _ORDER, epoch]).permutation(count)
