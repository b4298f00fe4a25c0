"""DFlash's loss, plus the selector's cross-entropy among the candidates, after the true token."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backbone import Drafter
from ..cross_entropy import LinearCrossEntropy
from ..dflash.model import DFlashObjective
from ..objective import Chunk, Loss
from .model import DFlash2Drafter
from .selector import top_k


def _top_k(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    if not logits.is_cuda:
        return top_k(logits, k)
    from . import kernels  # training on a GPU needs Triton anyway

    return kernels.top_k(logits, k)


def _add_weighted_rows(total: Tensor, table: Tensor, rows: Tensor, weights: Tensor) -> None:
    if not total.is_cuda:
        total += F.embedding_bag(rows, table, per_sample_weights=weights, mode="sum")
        return
    from . import kernels

    kernels.add_weighted_rows(total, table, rows, weights)


class DFlash2Objective(DFlashObjective):
    def loss(
        self,
        drafter: Drafter,
        hidden: Tensor,
        chunk: Chunk,
        final: Tensor | None,
        cross_entropy: LinearCrossEntropy,
    ) -> Loss:
        assert isinstance(drafter, DFlash2Drafter)
        frozen, count = cross_entropy.frozen, drafter.config.selector_top_k
        found: list[list[Tensor]] = []

        def note_candidates(logits: Tensor, teacher: Tensor | None) -> None:
            values, rows = _top_k(logits, count)
            found.append([values, rows, *([] if teacher is None else [teacher.gather(1, rows)])])

        labels, transform = self._labels(chunk, final), drafter.transform
        losses, gradient = cross_entropy(hidden, labels, chunk.weights, transform, note_candidates)
        weights, weight = self._finish_weights(chunk, losses, gradient)

        values, rows, *teacher = map(torch.cat, zip(*found, strict=True))
        # A hard label that is no candidate leaves a row of zeros, and so no loss.
        wanted = teacher[0].float().softmax(-1) if teacher else (rows == labels[:, None]).float()
        tokens = rows if frozen.head_tokens is None else frozen.head_tokens.take(rows)
        pairs = drafter.candidate_selector(hidden, chunk.previous[:, None], tokens)[:, 0]
        log_probs = (values.float() + pairs.detach()).log_softmax(-1)
        losses = losses - (wanted * log_probs).sum(-1)
        by_score = (log_probs.exp() * wanted.sum(-1, keepdim=True) - wanted) * weights[:, None]
        by_score = by_score.to(hidden.dtype)

        slope = transform.slope(values)
        by_logit = by_score if slope is None else by_score * slope
        _add_weighted_rows(gradient, frozen.head, rows, by_logit)
        return Loss(losses @ weights, weight, [hidden, pairs], [gradient, by_score])
