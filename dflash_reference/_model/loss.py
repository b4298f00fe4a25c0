"""The decayed cross-entropy, computed in chunks so that whole logits never exist."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .drafter import FrozenEnds

_LOGITS_PER_CHUNK = 2**28


class ScoredSlots(NamedTuple):
    """The slots that count towards the loss. Every field is [slots]."""

    rows: Tensor  # in the drafter's output
    positions: Tensor  # of the token that each predicts
    weights: Tensor


def scored_slots(anchors: Tensor, supervised: Tensor, block_size: int, decay: float) -> ScoredSlots:
    """Slot k predicts the token at anchor + k. The anchor and unsupervised tokens weigh 0."""
    slot = torch.arange(block_size).repeat(len(anchors))
    positions = anchors.repeat_interleave(block_size) + slot
    within_answer = torch.cat([supervised, supervised.new_zeros(block_size)])[positions]
    rows = (within_answer & (slot > 0)).nonzero()[:, 0]
    return ScoredSlots(rows, positions[rows], torch.exp(-(slot[rows] - 1) / decay))


def weighted_loss(hidden: Tensor, labels: Tensor, weights: Tensor, ends: FrozenEnds) -> Tensor:
    """The weighted sum, not mean, of each row's cross-entropy through the frozen head.

    `labels` holds head rows, [slots], or for soft labels the target's final hidden states,
    [slots, hidden].
    """
    loss: Tensor = _ChunkedLoss.apply(hidden, labels, weights, ends)  # type: ignore[no-untyped-call]
    return loss


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradient while its logits are at hand, so none is kept or recomputed."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, labels: Tensor, weights: Tensor, ends: FrozenEnds
    ) -> Tensor:
        total, gradient = weights.new_zeros(()), torch.empty_like(hidden)
        chunk_rows = max(_LOGITS_PER_CHUNK // len(ends.head), 1)
        for start in range(0, len(hidden), chunk_rows):
            chunk = slice(start, start + chunk_rows)
            log_probs = ends.logits(hidden[chunk]).log_softmax(-1, dtype=torch.float32)
            if labels.is_floating_point():
                wanted = ends.logits(labels[chunk]).softmax(-1, dtype=torch.float32)
                losses = -torch.linalg.vecdot(wanted, log_probs)
                error = log_probs.exp_().sub_(wanted)
            else:
                label = labels[chunk, None]
                losses = -log_probs.gather(1, label)[:, 0]
                error = log_probs.exp_().scatter_add_(1, label, log_probs.new_full(label.shape, -1))
            total += (losses * weights[chunk]).sum()
            gradient[chunk] = (error.to(hidden.dtype) @ ends.head) * weights[chunk, None]
        ctx.save_for_backward(gradient)
        return total

    @staticmethod
    def backward(ctx: Any, *scale: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.saved_tensors[0] * scale[0], None, None, None
