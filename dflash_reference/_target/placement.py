"""Where a target's weights lie, and in which form. Other code sees only `device` and dense rows."""

from dataclasses import dataclass
from typing import Any

import torch

from .._drafters.backbone import EmbedAndHead
from .info import TargetInfo


@dataclass(frozen=True)
class Placement:
    device: torch.device  # where token ids go in, and hidden states and logits come out
    dtype: torch.dtype

    @property
    def devices(self) -> list[torch.device]:
        """The devices that hold layers."""
        return [self.device]

    def load(self, info: TargetInfo) -> Any:
        return info.load_model(dtype=self.dtype).to(self.device)

    def embed_and_head(self, model: Any) -> EmbedAndHead:
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        bias = None if head.bias is None else head.bias.detach()
        return EmbedAndHead(embedding.weight.detach(), head.weight.detach(), bias)
