"""The settings of the commands that generate text."""

from dataclasses import KW_ONLY, MISSING, dataclass
from pathlib import Path

from .._base.errors import InputError
from .fields import DType, Settings, setting, setting_of
from .training import TrainConfig


@dataclass(frozen=True, kw_only=True)
class SamplingSettings(Settings):
    """What decides an answer, besides the target and the prompt."""

    max_new_tokens: int = setting(256, "the most tokens of an answer", minimum=1)
    temperature: float = setting(0.0, "0 is greedy", minimum=0)
    top_p: float | None = setting(
        None, "sample from the likeliest tokens that sum to X", above=0, maximum=1
    )
    top_k: int | None = setting(None, "sample from the N likeliest tokens", minimum=1)
    seed: int | None = setting(None, "fixes what is sampled", minimum=0)
    thinking: bool | None = setting_of(TrainConfig, "thinking")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.temperature and (self.top_p not in (None, 1) or self.top_k):
            raise InputError("--top-p and --top-k need a --temperature above 0")


@dataclass(frozen=True, kw_only=True)
class DeviceSettings(Settings):
    device: str | None = setting(None, "cpu or cuda:N", shown="the first GPU, if there is one")
    dtype: DType | None = setting_of(TrainConfig, "dtype")
    target_gib: float | None = setting_of(TrainConfig, "target_gib")


@dataclass(frozen=True)
class DrafterSettings(Settings):
    """A stored drafter, and its target."""

    drafter: str | Path = setting(MISSING, "a drafter's folder or hub name, a checkpoint or a run")
    _: KW_ONLY
    target: str | Path | None = setting_of(TrainConfig, "target", None, shown="the drafter's own")
    trust_remote_code: bool = setting_of(TrainConfig, "trust_remote_code")


@dataclass(frozen=True, kw_only=True)
class SpeculationSettings(SamplingSettings, DeviceSettings, DrafterSettings):
    """What `generate` and `eval` share."""

    thinking: bool | None = setting_of(TrainConfig, "thinking", shown="as in training")
    block_size: int | None = setting(
        None, "draft smaller blocks, counting the anchor", minimum=2, shown="the drafter's"
    )
    cuda_graphs: bool = setting(True, "replay decoding steps as CUDA graphs on a GPU")
