"""A mix of cross-entropy and the L1 distance, which is 2 - 2 times the chance of acceptance."""

from collections.abc import Callable

import torch
from torch import Tensor

OverlapTerms = Callable[[float, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]


def overlap_terms(l1_share: float, logits: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each row's cross-entropy and L1 distance, and their mix's gradient by `logits`.

    `wanted` holds the target's logits, or a label for each row. This is memory-bound, so it should
    be one kernel.
    """
    if wanted.is_floating_point():
        p = wanted.softmax(-1, dtype=torch.float32)
    else:
        p = (torch.arange(logits.shape[1], device=logits.device) == wanted[:, None]).float()
    log_q = logits.log_softmax(-1, dtype=torch.float32)
    q = log_q.exp()
    gradient = difference = q - p
    if l1_share:
        sign = difference.sign()
        gradient = difference.lerp(q * (sign - (q * sign).sum(-1, keepdim=True)), l1_share)
    return -(p * log_q).sum(-1), difference.abs().sum(-1), gradient.to(logits.dtype)
