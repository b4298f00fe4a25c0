"""The settings that DSpark adds. The defaults are those of its released drafters."""

from dataclasses import dataclass
from typing import Any

from ..config import DrafterConfig


@dataclass(frozen=True, kw_only=True)
class DSparkConfig(DrafterConfig):
    sample_from_anchor: bool = True  # slot k predicts the token at anchor + k + 1
    markov_rank: int = 256
    markov_head_type: str = "vanilla"
    enable_confidence_head: bool = True
    confidence_head_with_markov: bool = True

    @classmethod
    def fitting(cls, shared: DrafterConfig, is_trained: bool) -> dict[str, Any]:
        return {"sample_from_anchor": not is_trained}  # trained slots keep their positions

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_positive("markov_rank", kinds=(int,))
        if self.markov_head_type != "vanilla":
            raise ValueError(f"markov_head_type {self.markov_head_type!r} is not supported")

    @property
    def draft_count(self) -> int:
        return self.block_size - (not self.sample_from_anchor)
