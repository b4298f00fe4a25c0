"""DFlash 2's drafts: a walk from the anchor through each slot's candidates."""

import torch
from torch import Tensor, nn

from ..backbone import Drafter, Drafts, Draw, EmbedAndHead
from .config import DFlash2Config
from .layers import DFlash2Layer
from .selector import CandidateSelector, top_k


class DFlash2Drafter(Drafter):
    config: DFlash2Config
    layer_class = DFlash2Layer
    truncates_drafts = False

    def __init__(self, config: DFlash2Config) -> None:
        super().__init__(config)
        self.candidate_selector = CandidateSelector(config)

    @property
    def output_modules(self) -> list[nn.Module]:
        return [self.norm, self.candidate_selector]

    def propose(
        self, hidden: Tensor, anchors: Tensor, frozen: EmbedAndHead, sample: Draw | None = None
    ) -> Drafts:
        """Choose a successor for every candidate at once, so that the walk only looks them up."""
        candidates, scores = self._lattice(hidden, anchors, frozen)
        rows = scores.flatten(0, 2)
        choices = Drafts(rows.argmax(-1)) if sample is None else sample(rows)
        path = [torch.zeros_like(anchors)[:, None]]
        for successors in choices.tokens.view_as(candidates).unbind(1):
            path.append(successors.gather(1, path[-1]))
        chosen = torch.stack(path, 1)  # [blocks, anchor and drafts, 1]
        tokens = candidates.gather(2, chosen[:, 1:]).flatten()
        if choices.probs is None:
            return Drafts(tokens)
        used = choices.probs.view_as(scores).take_along_dim(chosen[:, :-1, None], 2)
        probs = used.new_zeros(len(tokens), len(frozen.head))
        return Drafts(tokens, probs.scatter_(1, candidates.flatten(0, 1), used.flatten(0, 2)))

    def _lattice(
        self, hidden: Tensor, anchors: Tensor, frozen: EmbedAndHead
    ) -> tuple[Tensor, Tensor]:
        """Return the candidates, [blocks, drafts, K], and their scores after each of those before.

        The scores are [blocks, drafts, K, K]. Before the first draft, all K stand for the anchor.
        """
        logits = self.draft_slots(frozen.transposed_logits(hidden).T)
        values, candidates = top_k(logits.flatten(0, 1).contiguous(), self.config.selector_top_k)
        candidates, order = candidates.sort()  # the lowest token wins a tie, as in DFlash
        values = self.transform.after_head(values.gather(1, order).float())
        by_block = candidates.view(*logits.shape[:2], -1)
        previous = by_block.roll(1, 1)
        previous[:, 0] = anchors[:, None]
        slots = self.draft_slots(hidden).flatten(0, 1)
        pairs = self.candidate_selector(slots, previous.flatten(0, 1), candidates)
        return by_block, (values[:, None] + pairs).unflatten(0, logits.shape[:2])

    def initial_weight(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        """Start as DFlash: the convolutions change nothing, and the selector adds 0."""
        if name.endswith("base_kernel"):
            return torch.zeros(shape).index_fill_(1, torch.tensor(0), 1)
        if name.endswith(("kernel_projection.weight", "successor_codebook")):
            return torch.zeros(shape)
        return super().initial_weight(name, shape, generator)
