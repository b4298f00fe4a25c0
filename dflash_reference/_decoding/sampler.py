"""Samples tokens and verifies drafts: greedily, or keeping the target's distribution."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .._drafters.backbone import Drafts

_SAMPLED_AT_ONCE = 2**24  # logits, which take 128 MiB in float64
_GROUP = 256


class Acceptance:
    """The accepted drafts and the target's own next token, on their way to the host."""

    def __init__(self, kept: Tensor, drafts: Tensor, last: Tensor) -> None:
        self._numbers = torch.cat([kept, last, drafts]).to("cpu", non_blocking=True)
        stream = torch.cuda.current_stream(kept.device) if kept.is_cuda else None
        self._copied = None if stream is None else stream.record_event()

    def tokens(self) -> list[int]:
        if self._copied:
            self._copied.synchronize()
        kept, last, *drafts = self._numbers.tolist()
        return [*drafts[:kept], last]


@dataclass(frozen=True)
class Sampler:
    """Greedy at temperature 0, and otherwise speculative sampling (arXiv 2211.17192)."""

    temperature: float = 0.0
    top_p: float | None = None
    top_k: int | None = None
    generator: torch.Generator | None = None

    def probs(self, logits: Tensor) -> Tensor:
        """Apply temperature, then top-k, then top-p: the order of transformers and the engines."""
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        # From the largest down, so that a tiny temperature cannot overflow.
        logits = (logits - logits.amax(-1, keepdim=True)) / max(self.temperature, 1e-30)
        if self.top_k and self.top_k < logits.shape[-1]:
            least = logits.topk(self.top_k).values[:, -1:]
            logits = logits.masked_fill(logits < least, -torch.inf)
        probs = logits.softmax(-1)
        if self.top_p is None or self.top_p >= 1:
            return probs
        ranked, order = probs.sort(descending=True)
        ranked = ranked * (ranked.cumsum(-1) - ranked < max(self.top_p, 1e-30))
        return probs.scatter_(-1, order, ranked / ranked.sum(-1, keepdim=True))

    def sample(self, logits: Tensor) -> Tensor:
        """Choose a token for each row of [rows, vocabulary]."""
        return self._draw(self.probs(logits)) if self.temperature else logits.argmax(-1)

    def sample_at(self, logits: Tensor, quantiles: Sequence[float]) -> Tensor:
        """Sample by inverse CDF, so that each row can bring a random number of its own."""
        rows, tokens = max(_SAMPLED_AT_ONCE // logits.shape[1], 1), []
        draws = torch.tensor(quantiles, dtype=torch.float64, device=logits.device)[:, None]
        for part, draw in zip(logits.split(rows), draws.split(rows), strict=True):
            # First a group of tokens, and then one of those: long running sums are slow on a GPU.
            probs = F.pad(self.probs(part), (0, -logits.shape[1] % _GROUP))
            groups = probs.view(len(part), -1, _GROUP)
            group, rest = _invert_cdf(groups.sum(-1, dtype=torch.float64), draw)
            member, _ = _invert_cdf(groups.take_along_dim(group[:, :, None], 1)[:, 0], rest)
            tokens.append((group * _GROUP + member)[:, 0])
        return torch.cat(tokens)

    def sample_drafts(self, logits: Tensor) -> Drafts:
        return Drafts(self._draw(probs := self.probs(logits)), probs)

    def verify(self, logits: Tensor, drafts: Drafts) -> Acceptance:
        """Accept draft k with probability min(1, p / q), where row k of `logits` gives p.

        At the first rejection, resample from the residual, max(p - q, 0).
        """
        if not self.temperature:
            choices = logits.argmax(-1)
            kept = _leading(choices[:-1] == drafts.tokens)
            return Acceptance(kept, drafts.tokens, choices[kept])
        assert drafts.probs is not None
        p, q, at = self.probs(logits), drafts.probs, drafts.tokens[:, None]
        uniform = torch.rand(at.shape, generator=self.generator, device=at.device)
        kept = _leading((uniform * q.gather(1, at) < p[:-1].gather(1, at))[:, 0])
        p = p.index_select(0, kept)
        residual = (p - F.pad(q, (0, 0, 0, 1)).index_select(0, kept)).clamp_(min=0)
        last = self._draw(residual.where(residual.any(), p))  # rounding can leave nothing
        return Acceptance(kept, drafts.tokens, last)

    def _draw(self, weights: Tensor) -> Tensor:
        """Draw an index for each row. Unlike `multinomial`, this never waits for the device."""
        noise = torch.empty_like(weights).exponential_(generator=self.generator)
        return (weights / noise.clamp_(min=1e-30)).argmax(-1)


def _invert_cdf(weights: Tensor, quantiles: Tensor) -> tuple[Tensor, Tensor]:
    """Return the column that holds each row's quantile, and the quantile within that column."""
    ends = weights.cumsum(-1, dtype=torch.float64)
    points = quantiles * ends[:, -1:]
    columns = torch.searchsorted(ends, points, right=True).clamp_(max=weights.shape[1] - 1)
    within = 1 - (ends.gather(1, columns) - points) / weights.gather(1, columns)
    return columns, within.clamp_(0, 1 - 2**-52)


def _leading(agrees: Tensor) -> Tensor:
    """Count the true values before the first false one: [1], still on the device."""
    return agrees.cumprod(0).sum(0, keepdim=True)
