"""The cross-entropy, with the overlap of the two distributions: the chance of acceptance."""

from collections.abc import Callable

import torch
from torch import Tensor

OverlapTerms = Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]


def overlap_terms(logits: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each row's cross-entropy and overlap, and the former's gradient by `logits`.

    `wanted` holds the target's logits, or a label for each row. This is memory-bound, so it should
    be one kernel.
    """
    if wanted.is_floating_point():
        p = wanted.softmax(-1, dtype=torch.float32)
    else:
        p = (torch.arange(logits.shape[1], device=logits.device) == wanted[:, None]).float()
    log_q = logits.log_softmax(-1, dtype=torch.float32)
    q = log_q.exp()
    return -(p * log_q).sum(-1), q.minimum(p).sum(-1), (q - p).to(logits.dtype)
