"""The weighted cross-entropy and its gradient, a few rows at a time: whole logits never exist."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .backbone import EmbedAndHead, LogitTransform
from .linear import GRADIENTS, VALUES, Fp8, fp8_linear, to_fp8
from .overlap import OverlapTerms, overlap_terms

ROW_MULTIPLE = 8  # of the rows that are scored together; a single row would compile anew
MOST_LOGITS = {"cpu": 2**26, "cuda": 2**29}  # at a time
_BARE_HEAD = LogitTransform()

SoftmaxTerms = Callable[[bool, Tensor, Tensor | None], tuple[Tensor, Tensor, Tensor | Fp8]]
# Sees some rows of the drafter's logits, and of the target's if the labels are soft.
Observer = Callable[[Tensor, Tensor | None], None]


def softmax_terms(
    in_fp8: bool, logits: Tensor, teacher: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | Fp8]:
    """Do all the work on whole rows of logits. It is memory-bound, so it should be one kernel.

    Given the target's logits, return the loss, 1, and the difference of the two softmaxes.
    Otherwise return the log-sum-exp, and the softmax's denominator and numerators.
    """
    largest = logits.amax(-1, keepdim=True).float()
    matrix = (logits - largest).exp()
    denominator = matrix.sum(-1, keepdim=True)
    reduced = largest + denominator.log()
    if teacher is not None:
        teacher = teacher.softmax(-1, dtype=torch.float32)
        reduced = reduced - (teacher * logits).sum(-1, keepdim=True)
        matrix, denominator = matrix / denominator - teacher, torch.ones_like(denominator)
    if in_fp8:
        return reduced, denominator, to_fp8(matrix, GRADIENTS, bound=matrix.new_ones(()))
    # Not in place: Inductor would write a new matrix all the same, and then copy it.
    return reduced, denominator, matrix.to(logits.dtype)


class LinearCrossEntropy:
    """The loss through the frozen head. Threads on one device share it."""

    def __init__(
        self,
        frozen: EmbedAndHead,
        in_fp8: bool = False,
        softmax: SoftmaxTerms = softmax_terms,
        overlap: OverlapTerms = overlap_terms,
    ) -> None:
        self.overlap = overlap  # for objectives that need more than the cross-entropy
        self.frozen, self._softmax, head = frozen, softmax, frozen.head
        self._max_rows = max(MOST_LOGITS[head.device.type] // len(head), ROW_MULTIPLE)
        fp8_head = to_fp8(head, VALUES) if in_fp8 else None
        self._fp8_heads = None if fp8_head is None else (fp8_head, fp8_head.transposed())

    @torch.no_grad()
    def __call__(
        self,
        hidden: Tensor,
        labels: Tensor,
        weights: Tensor,
        transform: LogitTransform = _BARE_HEAD,
        observe: Observer = lambda *_: None,
    ) -> tuple[Tensor, Tensor]:
        """Return each row's loss, and the gradient of their weighted sum by `hidden`.

        `labels` holds head rows, [rows], or the target's final hidden states, [rows, hidden].
        """
        score = self._score_soft if labels.is_floating_point() else self._score_hard
        losses, gradient = torch.empty_like(weights), torch.empty_like(hidden)
        for at in self.parts(len(hidden)):
            losses[at, None], gradient[at] = score(
                transform.after_head(self.logits(hidden[at])),
                labels[at],
                weights[at, None],
                transform,
                observe,
            )
        return losses, gradient

    def parts(self, rows: int) -> list[slice]:
        """Cut rows into the parts whose logits exist at one time."""
        count = math.ceil(rows / self._max_rows)
        size = math.ceil(rows / count / ROW_MULTIPLE) * ROW_MULTIPLE
        return [slice(start, start + size) for start in range(0, rows, size)]

    def _score_soft(
        self,
        logits: Tensor,
        final: Tensor,
        weights: Tensor,
        transform: LogitTransform,
        observe: Observer,
    ) -> tuple[Tensor, Tensor]:
        observe(logits, teacher := self.frozen.target_logits(final))
        losses, _, gradient = self._softmax_matmul(logits, teacher, transform.slope(logits))
        return losses, gradient * weights

    def _score_hard(
        self,
        logits: Tensor,
        labels: Tensor,
        weights: Tensor,
        transform: LogitTransform,
        observe: Observer,
    ) -> tuple[Tensor, Tensor]:
        """Score hard labels. For numerical stability near p = 1, the sum leaves the label out."""
        observe(logits, None)
        own, slope = logits.gather(1, labels[:, None]), transform.slope(logits)
        logits.scatter_(1, labels[:, None], torch.finfo(logits.dtype).min)
        others, denominator, other_rows = self._softmax_matmul(logits, None, slope)
        scale = weights * (others - own).sigmoid()
        own_rows = self.frozen.head.index_select(0, labels)
        if slope is not None:
            own_rows *= slope.gather(1, labels[:, None])
        return F.softplus(others - own), (other_rows / denominator).sub_(own_rows).mul_(scale)

    def _softmax_matmul(
        self, logits: Tensor, teacher: Tensor | None, slope: Tensor | None
    ) -> tuple[Tensor, ...]:
        in_fp8 = self._fp8_heads is not None and slope is None
        reduced, denominator, matrix = self._softmax(in_fp8, logits, teacher)
        if isinstance(matrix, Tensor):
            matrix = matrix if slope is None else matrix.mul_(slope)
            return reduced, denominator, matrix @ self.frozen.head
        assert self._fp8_heads
        return reduced, denominator, fp8_linear(matrix, self._fp8_heads[1], logits.dtype)

    def logits(self, hidden: Tensor) -> Tensor:
        """Apply the bare head, in FP8 if that was chosen."""
        if self._fp8_heads is None:
            return self.frozen.logits(hidden)
        logits = fp8_linear(to_fp8(hidden, VALUES), self._fp8_heads[0], hidden.dtype, True)
        return logits if self.frozen.head_bias is None else logits.add_(self.frozen.head_bias)
