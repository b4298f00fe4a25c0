"""Packs samples into one context and chunks of blocks, in a few shape buckets. On the host."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from .._data.token_store import Sample
from .._drafters.cross_entropy import ROW_MULTIPLE
from .._drafters.masks import TILE, Blocks
from .._drafters.objective import Chunk, Indices, Objective

K = TypeVar("K")

_SIZES, _RATIO = 3, 4  # how many buckets there are at most, and how far apart
_CHUNK_COST = 0.5  # of starting one more chunk, in units of the smallest


@dataclass(frozen=True)
class ShapeBuckets:
    """Sizes to pad to, largest first. Unless `static`, nothing is padded: they are only limits."""

    context_rows: tuple[int, ...]
    chunk_blocks: tuple[int, ...]
    static: bool

    @classmethod
    def up_to(cls, tokens: int, blocks: int, block_size: int, *, static: bool) -> "ShapeBuckets":
        if not static:
            return cls((tokens,), (blocks,), static)
        whole_tiles = TILE // math.gcd(TILE, block_size)
        return cls(_bucket_sizes(tokens, TILE), _bucket_sizes(blocks, whole_tiles), static)

    def context_for(self, tokens: int) -> int:
        return min(size for size in self.context_rows if size >= tokens) if self.static else tokens

    def chunks_for(self, blocks: int) -> list[int]:
        """Sizes of chunks that hold this many blocks. Only the last may have room to spare."""
        if self.static:
            return _cut(blocks, self.chunk_blocks)
        whole, rest = divmod(blocks, self.chunk_blocks[0])
        return [self.chunk_blocks[0]] * whole + [rest] * bool(rest)


def assign_largest_first(sizes: Mapping[K, int], workers: int) -> list[list[K]]:
    """Split items among workers: the largest first, to the least loaded. Ties keep their order."""
    shares: list[list[K]] = [[] for _ in range(workers)]
    loads = [0] * workers
    for item in sorted(sizes, key=lambda item: -sizes[item]):
        worker = loads.index(min(loads))
        shares[worker].append(item)
        loads[worker] += sizes[item]
    return shares


def _bucket_sizes(largest: int, multiple: int) -> tuple[int, ...]:
    sizes = {math.ceil(largest / _RATIO**bucket / multiple) * multiple for bucket in range(_SIZES)}
    return tuple(sorted(sizes, reverse=True))


def _cut(blocks: int, sizes: tuple[int, ...]) -> list[int]:
    """Cut into the largest chunks, and the rest into one more or, if cheaper, smaller ones."""
    whole, rest = divmod(blocks, sizes[0])
    endings = [[sizes[0]] * bool(rest), *([_cut(rest, sizes[1:])] if sizes[1:] else [])]
    cheapest = min(endings, key=lambda ending: sum(ending) + _CHUNK_COST * sizes[-1] * len(ending))
    return [sizes[0]] * whole + cheapest


class Document(NamedTuple):
    sample: Sample
    anchors: Indices


class Pack(NamedTuple):
    positions: Tensor  # [context rows], each within its document
    chunks: list[Chunk]


@dataclass(frozen=True)
class Packer:
    buckets: ShapeBuckets
    objective: Objective

    def pack(self, documents: Sequence[Document]) -> Pack:
        lengths = np.array([len(document.sample) for document in documents])
        starts = lengths.cumsum() - lengths
        ids = np.concatenate([document.sample.ids for document in documents])
        supervised = np.concatenate([document.sample.supervised for document in documents])
        owner = np.repeat(range(len(documents)), [len(document.anchors) for document in documents])
        anchors = np.concatenate([document.anchors for document in documents]) + starts[owner]
        blocks = np.stack([anchors, starts[owner], ids[anchors]])
        ends = (starts + lengths)[owner]
        targets = self.objective.targets(Sample(ids, supervised), anchors, ends)

        chunks, done = [], 0
        for size in self.buckets.chunks_for(len(anchors)):
            part = slice(done, done + size)
            chunks.append(_chunk(blocks[:, part], size, [each[part] for each in targets]))
            done += size
        positions = np.arange(len(ids)) - starts.repeat(lengths)
        return Pack(_padded(positions, self.buckets.context_for(len(ids))), chunks)


def _padded(array: np.ndarray, length: int) -> Tensor:
    """Pad with zeros, several times as fast as `np.pad` at these sizes."""
    padded = np.zeros(length, array.dtype)
    padded[: len(array)] = array
    return torch.from_numpy(padded)


def _chunk(blocks: Indices, size: int, targets: list[np.ndarray]) -> Chunk:
    """Pad a chunk with unscored blocks, and its scores with the first anchor's, of weight 0."""
    (scored, *fields), count = targets, blocks.shape[1]
    blocks = blocks.take(np.arange(size), 1, mode="clip")
    blocks[:2, count:] = blocks[1, -1] // TILE * TILE  # an empty context, which touches no tile
    slots = np.flatnonzero(scored), *(field[scored] for field in fields)
    length = math.ceil(len(slots[0]) / ROW_MULTIPLE) * ROW_MULTIPLE
    return Chunk(Blocks(*map(torch.from_numpy, blocks)), *(_padded(each, length) for each in slots))
