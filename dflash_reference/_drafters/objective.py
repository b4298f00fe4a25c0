"""What training needs of an architecture's objective."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import numpy.typing as npt
from torch import Tensor

from .._data.token_store import Sample
from .backbone import Drafter
from .config import DrafterConfig
from .cross_entropy import LinearCrossEntropy
from .masks import Blocks
from .position_weights import PositionWeights

Indices = npt.NDArray[np.intp]


class SlotTargets(NamedTuple):
    """Each slot's label and weight, on the host. Every field is [blocks, block_size]."""

    scored: npt.NDArray[np.bool_]
    labels: Indices  # rows of the head, or for soft labels of the context
    weights: npt.NDArray[np.float32]
    previous: Indices  # the true token before the one to predict


class Chunk(NamedTuple):
    """Blocks that go through the layers together, and the targets of their scored slots."""

    blocks: Blocks
    rows: Tensor  # [scored slots], in the last layer's output
    labels: Tensor  # [scored slots]
    weights: Tensor  # [scored slots]
    previous: Tensor  # [scored slots]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Chunk":
        return Chunk(Blocks(*map(change, self.blocks)), *map(change, self[1:]))


class Loss(NamedTuple):
    """A chunk's loss, and where backward starts. A step divides once, by all chunks' weight."""

    total: Tensor
    weight: Tensor
    outputs: list[Tensor]
    gradients: list[Tensor]  # of `total`, by `outputs`


class Objective(Protocol):
    def targets(self, sample: Sample, anchors: Indices, ends: Indices) -> SlotTargets:
        """Label the blocks of joined samples. `ends` has the end of each block's own sample."""

    def loss(
        self,
        drafter: Drafter,
        hidden: Tensor,
        chunk: Chunk,
        final: Tensor | None,
        cross_entropy: LinearCrossEntropy,
    ) -> Loss:
        """Score `hidden`, [scored slots, hidden]. `final` is what the target's head would read."""


@dataclass(frozen=True)
class Architecture:
    class_name: str  # under `architectures` in config.json
    config: type[DrafterConfig]
    model: type[Drafter]
    # The last argument is each token's row in the head, or None for soft labels.
    objective: Callable[[DrafterConfig, PositionWeights, Indices | None], Objective]
