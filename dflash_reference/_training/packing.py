"""Documents to a pack: one context, and their blocks cut into chunks. This runs on the host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from .._data.samples import Sample
from .._model.loss import ROW_MULTIPLE
from .._model.masks import Blocks
from .shapes import Shapes

Indices = npt.NDArray[np.intp]


class Document(NamedTuple):
    sample: Sample
    anchors: Indices


class Chunk(NamedTuple):
    """Blocks that go through the layers together, and their slots that count towards the loss."""

    blocks: Blocks
    rows: Tensor  # [scored slots], in the last layer's output
    labels: Tensor  # [scored slots]: rows of the head, or for soft labels of the context
    weights: Tensor  # [scored slots]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Chunk":
        return Chunk(Blocks(*map(change, self.blocks)), *map(change, self[1:]))


class Pack(NamedTuple):
    positions: Tensor  # [context rows], each within its document
    chunks: list[Chunk]
    loss_weight: float | None  # None for D-PACE: the chunks' weights only say which slots count


@dataclass(frozen=True)
class Packer:
    shapes: Shapes
    block_size: int
    loss_decay: float | None  # None for D-PACE
    head_row_of_token: Indices | None  # None for soft labels

    def pack(self, documents: Sequence[Document]) -> Pack:
        """Slot k predicts the token at anchor + k, if that is supervised and in its document."""
        lengths = np.array([len(document.sample) for document in documents])
        starts = lengths.cumsum() - lengths
        ids = np.concatenate([document.sample.ids for document in documents]).astype(np.intp)
        supervised = np.concatenate([document.sample.supervised for document in documents])
        owner = np.repeat(range(len(documents)), [len(document.anchors) for document in documents])
        anchors = np.concatenate([document.anchors for document in documents]) + starts[owner]
        blocks = np.stack([anchors, starts[owner], ids[anchors]])

        slot = np.arange(self.block_size)
        predicted = anchors[:, None] + slot
        scored = (slot > 0) & (predicted < (starts + lengths)[owner, None])
        scored &= supervised.take(predicted, mode="clip")
        decay = np.exp(-(slot - 1).clip(0) / self.loss_decay) if self.loss_decay else 1
        weights = (scored * decay).astype(np.float32)
        if self.head_row_of_token is None:  # a token's distribution comes from the row before it
            labels = predicted - 1
        else:
            labels = self.head_row_of_token[ids.take(predicted, mode="clip")]

        chunks, done = [], 0
        for size in self.shapes.chunks_for(len(anchors)):
            part = slice(done, done + size)
            chunks.append(_chunk(blocks[:, part], size, scored[part], labels[part], weights[part]))
            done += size
        positions = np.arange(len(ids)) - starts.repeat(lengths)
        positions = np.pad(positions, (0, self.shapes.context_for(len(ids)) - len(ids)))
        loss_weight = float(weights.sum(dtype=np.float64)) if self.loss_decay else None
        return Pack(torch.from_numpy(positions), chunks, loss_weight)


def _chunk(
    blocks: Indices,
    size: int,
    scored: npt.NDArray[np.bool_],
    labels: Indices,
    weights: npt.NDArray[np.float32],
) -> Chunk:
    """Padding repeats the last block, unscored, and scores the first anchor, with weight 0."""
    blocks = np.pad(blocks, ((0, 0), (0, size - blocks.shape[1])), mode="edge")
    slots = np.flatnonzero(scored), labels[scored], weights[scored]
    spare = -len(slots[0]) % ROW_MULTIPLE
    return Chunk(
        Blocks(*torch.from_numpy(blocks)),
        *(torch.from_numpy(np.pad(field, (0, spare))) for field in slots),
    )
