"""What `generate` and `eval` share. The checks need no torch."""

from dataclasses import dataclass
from pathlib import Path

from .._config import DType, check_setting
from .._errors import InputError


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
        check_setting("temperature", self.temperature, minimum=0)
        check_setting("top_p", self.top_p, above=0)
        check_setting("top_k", self.top_k, minimum=1)
        check_setting("seed", self.seed, minimum=0)
        if self.top_p and self.top_p > 1:
            raise InputError(f"--top-p must be at most 1, not {self.top_p}")
        if not self.temperature and (self.top_p or self.top_k):
            raise InputError("--top-p and --top-k need a --temperature above 0")
