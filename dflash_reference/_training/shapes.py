"""The few shapes that compiled code sees, whatever the samples' lengths."""

import math
from dataclasses import dataclass

from .._model.masks import TILE

_SIZES, _RATIO = 3, 4  # how many sizes there are at most, and how far apart
_CHUNK_COST = 0.5  # of starting one more chunk, in units of the smallest


@dataclass(frozen=True)
class Shapes:
    """Sizes, largest first. Unless `fixed`, the largest is a limit and nothing is padded."""

    context_rows: tuple[int, ...]
    chunk_blocks: tuple[int, ...]
    fixed: bool

    @classmethod
    def up_to(cls, tokens: int, blocks: int, block_size: int, *, fixed: bool) -> "Shapes":
        if not fixed:
            return cls((tokens,), (blocks,), fixed)
        return cls(
            _ladder(tokens, TILE), _ladder(blocks, TILE // math.gcd(TILE, block_size)), fixed
        )

    def context_for(self, tokens: int) -> int:
        return min(size for size in self.context_rows if size >= tokens) if self.fixed else tokens

    def chunks_for(self, blocks: int) -> list[int]:
        """Sizes of chunks that hold this many blocks. Only the last may have room to spare."""
        if self.fixed:
            return _cut(blocks, self.chunk_blocks)
        whole, rest = divmod(blocks, self.chunk_blocks[0])
        return [self.chunk_blocks[0]] * whole + [rest] * bool(rest)


def round_up(number: float, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple


def _ladder(largest: int, multiple: int) -> tuple[int, ...]:
    sizes = {round_up(largest / _RATIO**rung, multiple) for rung in range(_SIZES)}
    return tuple(sorted(sizes, reverse=True))


def _cut(blocks: int, sizes: tuple[int, ...]) -> list[int]:
    """What is left after the largest chunks goes into one more, or into smaller ones if cheaper."""
    whole, rest = divmod(blocks, sizes[0])
    endings = [[sizes[0]] * bool(rest), *([_cut(rest, sizes[1:])] if sizes[1:] else [])]
    cheapest = min(endings, key=lambda ending: sum(ending) + _CHUNK_COST * sizes[-1] * len(ending))
    return [sizes[0]] * whole + cheapest
