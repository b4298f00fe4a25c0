"""`data`: show what training would make of the data."""

from dataclasses import dataclass
from json import dumps
from typing import Any

from .._data.sources import sources_of
from .._settings.data import DataSettings
from .._settings.fields import Settings, setting
from .._settings.recipes import RECIPES
from .._settings.training import TrainConfig
from .flags import JsonFlag, command, flags_of
from .train import ConfigFlag, config_from

_OF_TRAIN = {
    *("target", "data", "data_weights", "max_length", "thinking", "trust_remote_code"),
    *("validation_data", "validation_split", *(field.name for field in flags_of(DataSettings))),
}


@dataclass(frozen=True)
class _Shown(Settings):
    sample: int = setting(1, "show the Nth sample", minimum=1)


_FLAGS = [field for field in flags_of(TrainConfig) if field.name in _OF_TRAIN]
_FLAGS += flags_of(ConfigFlag, _Shown, JsonFlag)


@command("data", "show what training would make of the data", _FLAGS)
def main(config: str | None = None, sample: int = 1, json: bool = False, **flags: Any) -> None:
    shown, checked = _Shown(sample), config_from(config, {**flags, "out": "unused"})
    source, _ = sources_of(checked)
    source.check()

    from .._base.devices import drafter_kind
    from .._data.summary import summarize
    from .._target.info import TargetInfo

    target = TargetInfo(checked.target, checked.trust_remote_code, checked.thinking)
    max_length = checked.max_length or RECIPES[drafter_kind(checked.drafter_devices)].max_length
    summary = summarize(
        source, target.chat, target.longest_sample(max_length), shown.sample, checked.data_weights
    )
    print(dumps(summary.as_json()) if json else summary.as_text())
