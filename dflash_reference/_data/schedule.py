"""What is trained when: a pure function of the seed, so every thread can work it out alone."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import numpy.typing as npt

from .token_store import Sample

_ORDER, _ANCHORS, _ORDER_IN_MIX = 0, 1, 2  # independent random streams


@dataclass(frozen=True)
class Mix:
    """Interleaves datasets evenly, so that any stretch of a run has their shares of the samples."""

    sizes: Sequence[int]  # the datasets lie in the token store one after another
    weights: Sequence[float]

    @functools.cached_property
    def _shares_of_rest(self) -> list[tuple[int, int]]:
        """Each dataset's share of the positions that those before it leave, as a fraction."""
        exact = [Fraction(str(weight)) for weight in self.weights]  # so 0.3,0.1 is 3,1
        return [(w / sum(exact[at:])).as_integer_ratio() for at, w in enumerate(exact)]

    def _taken(self, dataset: int, positions: int) -> int:
        above, below = self._shares_of_rest[dataset]
        return (2 * positions * above + below) // (2 * below)

    def draws(self, length: int) -> list[int]:
        """Count the samples that each dataset gives to the first `length` positions."""
        counts: list[int] = []
        for dataset in range(len(self.sizes)):
            counts.append(self._taken(dataset, length - sum(counts)))
        return counts

    def draw_at(self, position: int) -> tuple[int, int]:
        """Return a position's dataset, and how many samples that has given before."""
        dataset = 0
        while (before := self._taken(dataset, position)) == self._taken(dataset, position + 1):
            dataset, position = dataset + 1, position - before
        return dataset, before


@dataclass(frozen=True)
class Schedule:
    """Maps each of a run's `length` positions to a sample, with a new shuffle for each epoch.

    In a mix, each dataset is shuffled on its own, and again whenever it is used up.
    """

    sample_count: int
    length: int
    batch_size: int
    seed: int
    mix: Mix | None = None

    @property
    def steps(self) -> int:
        return math.ceil(self.length / self.batch_size)

    def positions(self, step: int) -> range:
        return range(step * self.batch_size, min((step + 1) * self.batch_size, self.length))

    @property
    def has_repeats(self) -> bool:
        """Whether any sample comes more than once."""
        draws = self.mix.draws(self.length) if self.mix else [self.length]
        return any(count > size for count, size in zip(draws, self._sizes, strict=True))

    def sample_at(self, position: int) -> int:
        dataset, draw = self.mix.draw_at(position) if self.mix else (0, position)
        repeat, offset = divmod(draw, self._sizes[dataset])
        return sum(self._sizes[:dataset]) + int(self._shuffles[dataset](repeat)[offset])

    @property
    def _sizes(self) -> Sequence[int]:
        return self.mix.sizes if self.mix else [self.sample_count]

    @functools.cached_property
    def _shuffles(self) -> list[Callable[[int], npt.NDArray[np.int64]]]:
        """A cache for each dataset, so that a small one's shuffles evict none of a large one's."""
        streams = [(_ORDER_IN_MIX, at) if self.mix else (_ORDER,) for at in range(len(self._sizes))]
        return [
            functools.lru_cache(maxsize=4)(functools.partial(_shuffle, (self.seed, *stream), size))
            for stream, size in zip(streams, self._sizes, strict=True)
        ]

    def anchors_at(self, position: int, sample: Sample, limit: int) -> npt.NDArray[np.intp]:
        """Draw up to `limit` anchors. Sorted, they make more of the mask's tiles full or empty."""
        candidates = sample.anchor_candidates()
        random = np.random.default_rng([self.seed, _ANCHORS, position])
        return np.sort(random.choice(candidates, min(limit, len(candidates)), replace=False))


def _shuffle(stream: tuple[int, ...], count: int, repeat: int) -> npt.NDArray[np.int64]:
    return np.random.default_rng([*stream, repeat]).permutation(count)
