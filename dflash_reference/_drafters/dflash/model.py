"""DFlash's drafts and objective: each masked slot is read through the target's head."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ..._data.token_store import Sample
from ..backbone import Drafter, Drafts, Draw, EmbedAndHead
from ..config import DrafterConfig
from ..cross_entropy import LinearCrossEntropy
from ..objective import Chunk, Indices, Loss, SlotTargets
from ..position_weights import PositionWeights


class DFlashDrafter(Drafter):
    def propose(
        self, hidden: Tensor, anchors: list[int], frozen: EmbedAndHead, sample: Draw | None = None
    ) -> Drafts:
        by_block = len(anchors), self.config.block_size
        if sample is None:  # with the anchors' rows, the matmul has a round size
            return Drafts(frozen.greedy_tokens(hidden).view(by_block)[:, 1:].flatten())
        return sample(frozen.logits(hidden.unflatten(0, by_block)[:, 1:].flatten(0, 1)))


@dataclass(frozen=True)
class DFlashObjective:
    config: DrafterConfig
    position_weights: PositionWeights
    head_row_of_token: Indices | None  # None for soft labels

    def targets(self, sample: Sample, anchors: Indices, ends: Indices) -> SlotTargets:
        slot = np.arange(self.config.block_size)
        predicted = anchors[:, None] + slot
        scored = (slot > 0) & (predicted < ends[:, None])
        scored &= sample.supervised.take(predicted, mode="clip")
        weights = (scored * self.position_weights.prior(len(slot))).astype(np.float32)
        if self.head_row_of_token is None:  # a token's distribution comes from the row before it
            return SlotTargets(scored, predicted - 1, weights)
        labels = self.head_row_of_token[sample.ids.take(predicted, mode="clip")]
        return SlotTargets(scored, labels, weights)

    def loss(
        self,
        drafter: Drafter,
        hidden: Tensor,
        chunk: Chunk,
        final: Tensor | None,
        cross_entropy: LinearCrossEntropy,
    ) -> Loss:
        labels = chunk.labels if final is None else final.index_select(0, chunk.labels)
        losses, gradient = cross_entropy(hidden, labels, chunk.weights)
        shape = len(chunk.blocks.anchors), self.config.block_size
        weights, weight = self.position_weights.finish(
            chunk.weights, losses, gradient, chunk.rows, shape
        )
        return Loss(losses @ weights, weight, [hidden], [gradient])
