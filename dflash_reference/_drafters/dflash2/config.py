"""The sizes that DFlash 2 adds. The defaults are those of its released drafters."""

import math
from dataclasses import dataclass
from typing import Any

from ..config import DrafterConfig


@dataclass(frozen=True, kw_only=True)
class DFlash2Config(DrafterConfig):
    conv_kernel_size: int = 2
    conv_group_size: int = 16  # channels that share a dynamic coefficient
    selector_rank: int = 256
    selector_top_k: int = 16

    @classmethod
    def fitting(cls, shared: DrafterConfig, is_trained: bool) -> dict[str, Any]:
        return {
            "conv_group_size": math.gcd(cls.conv_group_size, shared.hidden_size),
            "selector_top_k": min(cls.selector_top_k, shared.vocab_size),
        }

    def __post_init__(self) -> None:
        super().__post_init__()
        sizes = "conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"
        self._check_positive(*sizes, kinds=(int,))
        if self.hidden_size % self.conv_group_size:
            raise ValueError("hidden_size must be a multiple of conv_group_size")
        if self.selector_top_k > self.vocab_size:
            raise ValueError("selector_top_k must be at most vocab_size")
