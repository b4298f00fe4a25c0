"""The weighted cross-entropy and its gradient, a few rows at a time: whole logits never exist."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .drafter import FrozenEnds
from .products import GRADIENTS, VALUES, Fp8, fp8_linear, to_fp8

ROW_MULTIPLE = 8  # of the rows that are scored together; a single row would compile anew
_MOST_LOGITS = {"cpu": 2**26, "cuda": 2**29}  # at a time

Errors = Callable[[Tensor, Tensor, bool], tuple[Tensor, Tensor | Fp8]]


def softmax_errors(logits: Tensor, labels: Tensor, in_fp8: bool) -> tuple[Tensor, Tensor | Fp8]:
    """Each row's loss, and its gradient by the logits, which may overwrite them.

    `labels` holds the target's logits, or columns. A labelled column's error is left at 0: it is
    the largest by far, so the caller adds it without rounding.
    """
    log_probs = logits.log_softmax(-1, dtype=torch.float32)
    if labels.is_floating_point():
        wanted = labels.softmax(-1, dtype=torch.float32)
        losses, errors = -(wanted * log_probs).sum(-1), log_probs.exp() - wanted
    else:
        labelled = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
        losses = -log_probs.where(labelled, 0).sum(-1)
        errors = log_probs.exp().masked_fill_(labelled, 0)
    if in_fp8:
        return losses, to_fp8(errors, GRADIENTS, bound=errors.new_ones(()))
    return losses, logits.copy_(errors)


class Scorer:
    """The loss through the frozen head. Threads on one device share it."""

    def __init__(
        self, ends: FrozenEnds, in_fp8: bool = False, errors: Errors = softmax_errors
    ) -> None:
        self.ends, self._errors = ends, errors
        self._most_rows = max(_MOST_LOGITS[ends.head.device.type] // len(ends.head), ROW_MULTIPLE)
        self._fp8_heads = None
        if in_fp8:
            head = to_fp8(ends.head, VALUES)
            self._fp8_heads = head, head.transposed()

    @torch.no_grad()
    def __call__(self, hidden: Tensor, labels: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The weighted sum, not mean, of the rows' losses, and its gradient by `hidden`.

        `labels` holds head rows, [rows], or the target's final hidden states, [rows, hidden].
        """
        parts = math.ceil(len(hidden) / self._most_rows)
        size = math.ceil(len(hidden) / parts / ROW_MULTIPLE) * ROW_MULTIPLE
        losses, gradient = torch.empty_like(weights), torch.empty_like(hidden)
        for start in range(0, len(hidden), size):
            part = slice(start, start + size)
            losses[part], unweighted = self._score(hidden[part], labels[part])
            torch.mul(unweighted, weights[part, None], out=gradient[part])
        return losses @ weights, gradient

    def _score(self, hidden: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        head, soft = self.ends.head, labels.is_floating_point()
        wanted = self.ends.logits(labels) if soft else labels.clone()
        losses, errors = self._errors(self._logits(hidden), wanted, self._fp8_heads is not None)
        if isinstance(errors, Fp8):
            assert self._fp8_heads
            gradient = fp8_linear(errors, self._fp8_heads[1], hidden.dtype)
        else:
            gradient = errors @ head
        if not soft:
            gradient = torch.addcmul(gradient, (-losses).expm1()[:, None], head[labels])
        return losses, gradient

    def _logits(self, hidden: Tensor) -> Tensor:
        if self._fp8_heads is None:
            return self.ends.logits(hidden)
        logits = fp8_linear(to_fp8(hidden, VALUES), self._fp8_heads[0], hidden.dtype)
        return logits if self.ends.head_bias is None else logits.add_(self.ends.head_bias)
