"""DSpark's loss on the biased logits, after the true token, and the loss of its confidence."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backbone import Drafter
from ..cross_entropy import LinearCrossEntropy
from ..dflash.model import DFlashObjective
from ..objective import Chunk, Loss
from .model import DSparkDrafter


class DSparkObjective(DFlashObjective):
    def loss(
        self,
        drafter: Drafter,
        hidden: Tensor,
        chunk: Chunk,
        final: Tensor | None,
        cross_entropy: LinearCrossEntropy,
    ) -> Loss:
        assert isinstance(drafter, DSparkDrafter)
        frozen, transform, markov = cross_entropy.frozen, drafter.transform, drafter.markov_head
        previous, table = markov.markov_w1(chunk.previous), markov.markov_w2.weight
        rows = table if frozen.head_tokens is None else F.embedding(frozen.head_tokens, table)
        labels, parts = self._labels(chunk, final), cross_entropy.parts(len(hidden))

        def score(at: slice) -> tuple[Tensor, ...]:
            logits = transform.after_head(cross_entropy.logits(hidden[at]))
            slope = transform.slope(logits)
            logits.addmm_(previous[at], rows.T)
            wanted = labels[at] if final is None else frozen.target_logits(labels[at])
            entropy, overlap, by_logit = cross_entropy.overlap(logits, wanted)
            by_hidden = (by_logit if slope is None else by_logit * slope) @ frozen.head
            return by_logit, entropy, overlap, by_hidden, by_logit @ rows

        with torch.no_grad():
            # The table's gradient needs the final weights, so all of `by_logits` must be kept.
            by_logits, *others = zip(*map(score, parts), strict=True)
            entropy, overlap, by_hidden, by_previous = map(torch.cat, others)
            by_hidden *= chunk.weights[:, None]
            weights, weight = self._finish_weights(chunk, entropy, by_hidden)
            by_previous *= weights[:, None]
            weighted = (previous * weights[:, None]).to(previous.dtype)
            by_rows = by_logits[0].T @ weighted[parts[0]]
            for at, by_logit in zip(parts[1:], by_logits[1:], strict=True):
                by_rows.addmm_(by_logit.T, weighted[at])

        total = entropy @ weights
        outputs, gradients = [hidden, previous, rows], [by_hidden, by_previous, by_rows]
        if drafter.confidence_head is not None:
            confidence = drafter.confidence_head(hidden, previous).float()
            own = F.binary_cross_entropy_with_logits(confidence, overlap, weights, reduction="sum")
            total = total + own.detach()
            outputs, gradients = [*outputs, own], [*gradients, torch.ones_like(own)]
        return Loss(total, weight, outputs, gradients)
