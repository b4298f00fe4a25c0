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
        self, hidden: Tensor, anchors: Tensor, frozen: EmbedAndHead, sample: Draw | None = None
    ) -> Drafts:
        if sample is None:  # with the anchors' rows, the matmul has a round size
            return Drafts(self.draft_slots(frozen.greedy_tokens(hidden)).flatten())
        logits = frozen.logits(self.draft_slots(hidden).flatten(0, 1))
        return sample(self.transform.after_head(logits))


@dataclass(frozen=True)
class DFlashObjective:
    config: DrafterConfig
    position_weights: PositionWeights
    head_row_of_token: Indices | None  # None for soft labels

    def targets(self, sample: Sample, anchors: Indices, ends: Indices) -> SlotTargets:
        reach = self.config.draft_count + 1
        ahead = np.arange(reach - self.config.block_size, reach)  # of the anchor, slot by slot
        predicted = anchors[:, None] + ahead
        scored = (ahead > 0) & (predicted < ends[:, None])
        scored &= sample.supervised.take(predicted, mode="clip")
        weights = (scored * self.position_weights.prior(reach)[ahead]).astype(np.float32)
        previous = sample.ids.take(predicted - 1, mode="clip").astype(np.intp)
        if self.head_row_of_token is None:  # a token's distribution comes from the row before it
            return SlotTargets(scored, predicted - 1, weights, previous)
        labels = self.head_row_of_token[sample.ids.take(predicted, mode="clip")]
        return SlotTargets(scored, labels, weights, previous)

    def loss(
        self,
        drafter: Drafter,
        hidden: Tensor,
        chunk: Chunk,
        final: Tensor | None,
        cross_entropy: LinearCrossEntropy,
    ) -> Loss:
        labels = self._labels(chunk, final)
        losses, gradient = cross_entropy(hidden, labels, chunk.weights, drafter.transform)
        weights, weight = self._finish_weights(chunk, losses, gradient)
        return Loss(losses @ weights, weight, [hidden], [gradient])

    @staticmethod
    def _labels(chunk: Chunk, final: Tensor | None) -> Tensor:
        return chunk.labels if final is None else final.index_select(0, chunk.labels)

    def _finish_weights(
        self, chunk: Chunk, losses: Tensor, gradient: Tensor
    ) -> tuple[Tensor, Tensor]:
        shape = len(chunk.blocks.anchors), self.config.block_size
        return self.position_weights.finish(chunk.weights, losses, gradient, chunk.rows, shape)
