"""What `generate` and `eval` share. The checks need no torch."""

from dataclasses import dataclass
from pathlib import Path

from .._config import DType, check_sampling, check_setting


@dataclass(frozen=True, kw_only=True)
class Decoding:
    drafter: str | Path
    target: str | Path | None
    device: str | None
    dtype: DType | None
    thinking: bool | None
    trust_remote_code: bool
    max_new_tokens: int
    temperature: float
    top_p: float | None
    top_k: int | None
    seed: int | None
    cuda_graphs: bool

    def __post_init__(self) -> None:
        check_setting("max_new_tokens", self.max_new_tokens, minimum=1)
        check_sampling(self.temperature, self.top_p, self.top_k, self.seed)
