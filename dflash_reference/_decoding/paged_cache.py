"""A paged KV cache (arXiv 2309.06180), and the layout of one pass over many sequences."""

import array
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
import torch.nn.functional as F
from torch import Tensor

PAGE = 16  # tokens
_GATHERED_TOKENS = {"cpu": 2**12, "cuda": 2**16}  # on a CPU, few enough to stay in its cache
_COPIED_TOKENS = 2**15

Indices = npt.NDArray[np.int64]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class CachedSequence:
    """A sequence's pages, and how many of its tokens they hold."""

    def __init__(self) -> None:
        self.pages, self.length = array.array("q"), 0

    def slots(self, count: int) -> Indices:
        positions = np.arange(count)
        slots: Indices = np.array(self.pages)[positions // PAGE] * PAGE + positions % PAGE
        return slots


class Chunk(NamedTuple):
    """The tokens that a pass appends to a sequence."""

    sequence: CachedSequence
    ids: list[int]


class Tokens(NamedTuple):
    """The tokens of a pass, chunk after chunk. All are [tokens]; zeros are harmless padding."""

    ids: Tensor
    positions: Tensor
    slots: Tensor  # in the cache
    first_pages: Tensor  # where the sequence's pages begin in the page table
    before: Tensor  # how many tokens of its chunk come before
    after: Tensor


def lay_out(chunks: Sequence[Chunk]) -> tuple[Tensor, Tensor]:
    """Return the fields of `Tokens` as one matrix, and the page table. Both are on the host."""
    table = np.frombuffer(bytearray().join(chunk.sequence.pages for chunk in chunks), np.int64)
    sizes = [(len(ids), sequence.length, len(sequence.pages)) for sequence, ids in chunks]
    counts, starts, pages = np.array(sizes).T
    chunk = np.arange(len(chunks)).repeat(counts)
    before = np.arange(len(chunk)) - (counts.cumsum() - counts)[chunk]
    positions, first_pages = starts[chunk] + before, (pages.cumsum() - pages)[chunk]
    slots = table[first_pages + positions // PAGE] * PAGE + positions % PAGE
    ids = np.array([token for each in chunks for token in each.ids])
    fields = np.stack([ids, positions, slots, first_pages, before, counts[chunk] - before - 1])
    return torch.from_numpy(fields), torch.from_numpy(table)


class PagedKVCache:
    """Keys and values in pages, which sequences take as they grow. Padding writes to page 0."""

    def __init__(self, layers: int, heads: int, head_dim: int, like: Tensor) -> None:
        # Each is [slots, keys and values, heads, head_dim].
        self.layers = [like.new_zeros(PAGE, 2, heads, head_dim) for _ in range(layers)]
        self.page_bytes, self.capacity = layers * self.layers[0].nbytes, 0
        self._free: list[int] = []

    def grow(self, capacity: int) -> None:
        """Add pages, one layer at a time, so that the old and the new cache need not both fit."""
        for index in range(len(self.layers)):
            padding = (0,) * 7 + ((capacity - self.capacity) * PAGE,)
            self.layers[index] = F.pad(self.layers[index], padding)
        self._free[:0] = range(capacity, self.capacity, -1)
        self.capacity = capacity

    def reserve(self, sequence: CachedSequence, length: int) -> None:
        while len(sequence.pages) * PAGE < length:
            sequence.pages.append(self._free.pop())

    def free(self, sequence: CachedSequence) -> None:
        self._free += sequence.pages

    def copy(self, pairs: Sequence[tuple[CachedSequence, CachedSequence]]) -> None:
        """Fill the `length` tokens of each pair's second sequence from its first."""
        slots = np.hstack([[old.slots(new.length), new.slots(new.length)] for old, new in pairs])
        parts = torch.from_numpy(slots).to(self.layers[0].device).split(_COPIED_TOKENS, 1)
        for (sources, destinations), layer in itertools.product(parts, self.layers):
            layer.index_copy_(0, destinations, layer.index_select(0, sources))


class GatheredAttention:
    """What `paged_attention` computes, without Triton: SDPA on copies of the pages."""

    def __init__(self, chunks: Sequence[Chunk], heads_per_key: int, like: Tensor) -> None:
        """Group chunks of equal size and like length, for all layers of a pass."""
        firsts = [0, *itertools.accumulate(len(chunk.ids) for chunk in chunks)]
        shapes = [(len(ids), pages_for(sequence.length + len(ids))) for sequence, ids in chunks]
        order = sorted(range(len(chunks)), key=shapes.__getitem__, reverse=True)
        self._groups, self._buffer = [], like.new_empty(0)
        while order:
            count, pages = shapes[order[0]]
            most = max(_GATHERED_TOKENS[like.device.type] // (pages * PAGE), 1)
            members = [index for index in order[:most] if shapes[index][0] == count]
            del order[: len(members)]
            sequences, steps = [chunks[index].sequence for index in members], torch.arange(count)
            rows = torch.tensor([firsts[index] for index in members])[:, None] + steps
            table = torch.tensor([[*each.pages, *[0] * pages][:pages] for each in sequences])
            positions = torch.tensor([each.length for each in sequences])[:, None] + steps
            # Query heads that share a key head count as more tokens, so the keys are read once.
            positions = positions.repeat(1, heads_per_key).to(like.device)[:, None, :, None]
            is_later = torch.arange(pages * PAGE, device=like.device) > positions
            mask = like.new_zeros(is_later.shape).masked_fill_(is_later, -torch.inf)
            self._groups.append((rows.to(like.device), table.flatten().to(like.device), mask))

    def __call__(self, query: Tensor, cache: Tensor, scale: float) -> Tensor:
        output, (key_heads, width) = torch.empty_like(query), cache.shape[2:]
        by_page = cache.view(len(cache) // PAGE, -1)
        for rows, table, mask in self._groups:
            # One buffer for the whole pass: on a CPU, each new one would take page faults.
            pages = torch.index_select(by_page, 0, table, out=self._buffer.resize_(0))
            keys, values = pages.view(len(rows), -1, 2, key_heads, width).permute(2, 0, 3, 1, 4)
            queries = query[rows].transpose(1, 2)
            grouped = queries.reshape(len(rows), key_heads, -1, width)
            mixed = F.scaled_dot_product_attention(grouped, keys, values, mask, scale=scale)
            output[rows] = mixed.reshape(queries.shape).transpose(1, 2)
        return output
