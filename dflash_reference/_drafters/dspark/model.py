"""DSpark's heads, and its drafts: each slot's logits are biased by the draft before."""

import torch
from torch import Tensor, nn

from ..backbone import Drafter, Drafts, Draw, EmbedAndHead
from .config import DSparkConfig


class MarkovHead(nn.Module):
    """A bigram table of low rank: `markov_w2(markov_w1(previous token))` adds to the logits."""

    def __init__(self, config: DSparkConfig) -> None:
        super().__init__()
        self.markov_w1 = nn.Embedding(config.vocab_size, config.markov_rank)
        self.markov_w2 = nn.Linear(config.markov_rank, config.vocab_size, bias=False)


class ConfidenceHead(nn.Module):
    """Predicts the logit of a draft's acceptance, by which engines verify fewer under load."""

    def __init__(self, config: DSparkConfig) -> None:
        super().__init__()
        self.with_markov = config.confidence_head_with_markov
        self.proj = nn.Linear(config.hidden_size + config.markov_rank * self.with_markov, 1)

    def forward(self, hidden: Tensor, previous: Tensor) -> Tensor:
        """`previous` is the previous token's row of `markov_w1`."""
        logits: Tensor = self.proj(torch.cat([hidden, previous], 1) if self.with_markov else hidden)
        return logits[:, 0]


class DSparkDrafter(Drafter):
    def __init__(self, config: DSparkConfig) -> None:
        super().__init__(config)
        self.markov_head = MarkovHead(config)
        self.confidence_head = ConfidenceHead(config) if config.enable_confidence_head else None

    @property
    def output_modules(self) -> list[nn.Module]:
        return [self.norm, self.markov_head, *filter(None, [self.confidence_head])]

    def propose(
        self, hidden: Tensor, anchors: Tensor, frozen: EmbedAndHead, sample: Draw | None = None
    ) -> Drafts:
        # In fp32, so that a cap makes no ties.
        logits = self.transform.after_head(frozen.transposed_logits(hidden).T.float())
        markov, steps = self.markov_head, [Drafts(anchors)]
        for slot in self.draft_slots(logits.contiguous()).unbind(1):
            biased = slot + markov.markov_w2(markov.markov_w1(steps[-1].tokens))
            steps.append(Drafts(biased.argmax(-1)) if sample is None else sample(biased))
        tokens = torch.stack([step.tokens for step in steps[1:]], 1).flatten()
        probs = [step.probs for step in steps if step.probs is not None]
        return Drafts(tokens, torch.stack(probs, 1).flatten(0, 1) if probs else None)

    def initial_weight(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        """Start with no bias, and with a confidence that sends no noise into the layers."""
        if name.startswith(("markov_head.markov_w2", "confidence_head")):
            return torch.zeros(shape)
        if name.startswith("markov_head.markov_w1"):  # its scale sets how fast the bias is learned
            return torch.randn(shape, generator=generator)
        return super().initial_weight(name, shape, generator)
