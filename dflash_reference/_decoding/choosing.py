"""How tokens are chosen, and which drafts stand: greedily, or keeping the target's distribution."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._model.drafter import FrozenEnds


class Drafts(NamedTuple):
    tokens: Tensor  # [drafts]
    chances: Tensor | None = None  # [drafts, vocabulary]: what they were drawn from

    def first(self, count: int) -> "Drafts":
        return Drafts(self.tokens[:count], None if self.chances is None else self.chances[:count])


class Verdict:
    """On their way from the device: the drafts that stand, and a token of the target's own."""

    def __init__(self, kept: Tensor, drafts: Tensor, last: Tensor) -> None:
        self._numbers = torch.cat([kept, last, drafts]).to("cpu", non_blocking=True)
        self._arrival = (
            torch.cuda.current_stream(kept.device).record_event() if kept.is_cuda else None
        )

    def tokens(self) -> list[int]:
        if self._arrival:
            self._arrival.synchronize()
        kept, last, *drafts = self._numbers.tolist()
        return [*drafts[:kept], last]


class Greedy:
    def choose(self, logits: Tensor) -> int:
        """`logits` is [1, vocabulary]."""
        return int(logits.argmax())

    def propose(self, block: Tensor, ends: FrozenEnds) -> Drafts:
        """`block` is the drafter's output. With the anchor's row, the product's size is round."""
        return Drafts(ends.greedy_tokens(block)[1:])

    def judge(self, logits: Tensor, drafts: Drafts) -> Verdict:
        """Row k of `logits` judges draft k."""
        choices = logits.argmax(-1)
        kept = _leading(choices[:-1] == drafts.tokens)
        return Verdict(kept, drafts.tokens, choices[kept])


@dataclass(frozen=True)
class Sampler:
    """Speculative sampling (arXiv 2211.17192). Any drafter leaves the distribution as it is."""

    temperature: float
    top_p: float | None
    top_k: int | None
    generator: torch.Generator

    def chances(self, logits: Tensor) -> Tensor:
        """Temperature, then top-k, then top-p: the order of transformers and the engines."""
        logits = logits.float()
        # From the largest down, so that a tiny temperature cannot overflow.
        logits = (logits - logits.amax(-1, keepdim=True)) / max(self.temperature, 1e-30)
        if self.top_k and self.top_k < logits.shape[-1]:
            least = logits.topk(self.top_k).values[:, -1:]
            logits = logits.masked_fill(logits < least, -torch.inf)
        chances = logits.softmax(-1)
        if self.top_p is None or self.top_p >= 1:
            return chances
        ranked, order = chances.sort(descending=True)
        ranked = ranked * (ranked.cumsum(-1) - ranked < max(self.top_p, 1e-30))
        return chances.scatter_(-1, order, ranked / ranked.sum(-1, keepdim=True))

    def choose(self, logits: Tensor) -> int:
        return int(self._draw(self.chances(logits)))

    def propose(self, block: Tensor, ends: FrozenEnds) -> Drafts:
        chances = self.chances(ends.logits(block[1:]))
        return Drafts(self._draw(chances), chances)

    def judge(self, logits: Tensor, drafts: Drafts) -> Verdict:
        """A draft stands with chance min(1, p / q). The first to fall is drawn from p - q."""
        assert drafts.chances is not None
        p, q, at = self.chances(logits), drafts.chances, drafts.tokens[:, None]
        luck = torch.rand(at.shape, generator=self.generator, device=at.device)
        kept = _leading((luck * q.gather(1, at) < p[:-1].gather(1, at))[:, 0])
        p = p.index_select(0, kept)
        rest = (p - F.pad(q, (0, 0, 0, 1)).index_select(0, kept)).clamp_(min=0)
        last = self._draw(rest.where(rest.any(), p))  # rounding can leave nothing
        return Verdict(kept, drafts.tokens, last)

    def _draw(self, weights: Tensor) -> Tensor:
        """One index for each row. Unlike `multinomial`, this never waits for the device."""
        waits = torch.empty_like(weights).exponential_(generator=self.generator)
        return (weights / waits.clamp_(min=1e-30)).argmax(-1)


Chooser = Greedy | Sampler


def _leading(agrees: Tensor) -> Tensor:
    """How many are true before the first that is not: [1], still on the device."""
    return agrees.cumprod(0).sum(0, keepdim=True)
