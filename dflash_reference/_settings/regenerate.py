"""The settings of `regenerate`."""

import dataclasses
import os
from collections.abc import Callable
from dataclasses import KW_ONLY, MISSING, dataclass
from pathlib import Path
from typing import Any

from .._base.errors import InputError
from .data import DataSettings
from .decoding import DeviceSettings, SamplingSettings
from .fields import Paths, flag, plain, setting, setting_of
from .training import TrainConfig

CONCURRENCY, TIMEOUT, RETRIES = 64, 600.0, 5

_IN_PROCESS = ("allow_slow_kernels", "batch_size", "device", "dtype", "target_gib")
_SERVED = ("concurrency", "model", "retries", "timeout")


@dataclass(frozen=True)
class RegenerateConfig(SamplingSettings, DeviceSettings, DataSettings):
    target: str | Path = setting_of(TrainConfig, "target")
    data: Paths = setting_of(TrainConfig, "data")
    out: str | Path = setting(MISSING, "JSONL to write; the same command resumes", metavar="FILE")
    _: KW_ONLY
    limit: int | None = setting(None, "use the first N rows that are not malformed", minimum=1)
    answers: int = setting(1, "answers to sample for each prompt, as separate rows", minimum=1)
    max_new_tokens: int = setting_of(SamplingSettings, "max_new_tokens", 2048)
    top_p: float = setting_of(SamplingSettings, "top_p", 1.0)
    seed: int = setting_of(SamplingSettings, "seed", 0)
    batch_size: int | None = setting(None, "most prompts at once", minimum=1, shown="what fits")
    trust_remote_code: bool = setting_of(TrainConfig, "trust_remote_code")
    allow_slow_kernels: bool = setting_of(TrainConfig, "allow_slow_kernels")
    server: str | None = setting(
        None, "use this OpenAI-compatible server; a key goes in DFLASH_API_KEY", metavar="URL"
    )
    model: str | None = setting(None, "the server's name for the target", shown="--target")
    concurrency: int | None = setting(None, "requests at once", minimum=1, shown=CONCURRENCY)
    timeout: float | None = setting(None, "seconds for each request", above=0, shown=TIMEOUT)
    retries: int | None = setting(None, "further tries of a request", minimum=0, shown=RETRIES)
    on_row: Callable[[int, int], None] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.answers > 1 and not self.temperature:
            raise InputError("--answers needs a --temperature above 0: greedy ones are all equal")
        for name in _IN_PROCESS if self.server else _SERVED:
            if (value := getattr(self, name)) is not None and value is not False:
                problem = "has no effect with" if self.server else "needs"
                raise InputError(f"{flag(name)} {problem} --server")

    @property
    def served_name(self) -> str:
        return os.fspath(self.model or self.target)

    def lasting(self) -> dict[str, Any]:
        """Return the settings that must not change when a run resumes. A server's address may."""
        target = os.fspath(self.target)
        if not self.server and os.path.isdir(folder := os.path.expanduser(target)):
            target = os.path.realpath(folder)
        names = ["dtype", *(field.name for field in dataclasses.fields(SamplingSettings))]
        return {
            "server": bool(self.server),
            "target": target,
            "model": self.served_name if self.server else None,
            **{name: plain(getattr(self, name)) for name in names},
        }
