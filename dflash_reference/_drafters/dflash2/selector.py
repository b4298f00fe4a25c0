"""Finds each slot's candidates, and scores them given the token before."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import DFlash2Config

_GROUP = 128


def top_k(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the k largest of each row and their columns, in no order.

    They lie in the k groups of columns with the largest maxima. Finding those reads the logits
    once, where `topk` on a GPU reads them several times.
    """
    rows, columns = logits.shape
    size = math.gcd(columns, _GROUP)
    if size == 1 or columns <= k * size:
        return logits.topk(min(k, columns), sorted=False)
    groups = logits.view(rows, -1, size)
    best = groups.amax(-1).topk(k, sorted=False).indices
    members = groups.gather(1, best[:, :, None].expand(-1, -1, size)).flatten(1)
    values, at = members.topk(k, sorted=False)
    return values, best.gather(1, at // size) * size + at % size


class CandidateSelector(nn.Module):
    def __init__(self, config: DFlash2Config) -> None:
        super().__init__()
        shape = config.vocab_size, config.selector_rank
        self.predecessor_codebook = nn.Parameter(torch.empty(shape))
        self.successor_codebook = nn.Parameter(torch.empty(shape))
        self.hidden_projection = nn.Linear(config.hidden_size, config.selector_rank, bias=False)

    def forward(self, hidden: Tensor, previous: Tensor, candidates: Tensor) -> Tensor:
        """Score each pair of a previous token, [rows, P], and a candidate: [rows, P, K]."""
        query: Tensor = self.hidden_projection(hidden)[:, None]
        query = query * F.embedding(previous, self.predecessor_codebook)
        return query @ F.embedding(candidates, self.successor_codebook).mT
