"""Where a run's drafter comes from: random weights, or `--init`."""

import contextlib
import dataclasses
import hashlib
import logging
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._config import TrainConfig
from .._config_file import read_config_file, stored_settings
from .._errors import InputError
from .._export import load_drafter
from .._model.config import DrafterConfig
from .checkpoints import Record
from .folder import RunFolder

_log = logging.getLogger(__name__)


class Origin(NamedTuple):
    config: TrainConfig  # with the settings that the drafter brings
    inputs: dict[str, Any]  # for the checkpoints, and for processes to compare
    shape: DrafterConfig | None = None
    weights: dict[str, Tensor] | None = None


def origin_of(config: TrainConfig, record: Record | None) -> Origin:
    if record and record.inputs.get("init"):
        return _resumed(config, record)
    if config.init is None:
        return Origin(config, {"init": None})
    if record:
        raise InputError("this run began without --init: leave that out, or choose another --out")
    drafter, _, thinking = load_drafter(config.init)
    weights, digest = drafter.state_dict(), hashlib.sha256()
    for name, weight in weights.items():
        if not weight.isfinite().all():
            raise InputError(f"{name} of the drafter in {config.init} is not finite")
        digest.update(weight.view(torch.uint8).numpy().data)
    if config.thinking is None:
        config = dataclasses.replace(config, thinking=thinking)
    elif thinking not in (None, config.thinking):
        _log.warning("The drafter of --init was trained in the other thinking mode.")
    config = _with_window_of(drafter.config, config)
    _log.info("Starting from %s, with --sliding-window %d", config.init, config.sliding_window)
    return Origin(config, {"init": digest.hexdigest()[:16]}, drafter.config, weights)


def _resumed(config: TrainConfig, record: Record) -> Origin:
    """The checkpoint has all that is needed, so the first drafter may be gone."""
    shape = DrafterConfig(**{name: _with_tuples(value) for name, value in record.drafter.items()})
    with contextlib.suppress(InputError):  # only the leader has the folder
        first = read_config_file(RunFolder(config.out).config).get("init")
        if stored_settings(config).get("init") not in (None, first):
            _log.warning("--init is not read on resuming: this run began with %s.", first)
        config = dataclasses.replace(config, init=first)
    return Origin(_with_window_of(shape, config), {"init": record.inputs["init"]}, shape)


def _with_window_of(shape: DrafterConfig, config: TrainConfig) -> TrainConfig:
    if config.sliding_window != TrainConfig.sliding_window:
        return config
    return dataclasses.replace(config, sliding_window=shape.used_window or 0)


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
