"""Training that continues from the drafter of `--init`, whose shape overrules the defaults."""

import contextlib
import dataclasses
import hashlib
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.errors import InputError
from .._data.token_store import TokenStore
from .._drafters.architectures import initial_weights, with_architecture
from .._drafters.config import DrafterConfig
from .._formats.checkpoint import Record
from .._formats.loading import load_drafter
from .._settings.config_file import read_config_file, stored_settings
from .._settings.fields import flag
from .._settings.training import TrainConfig
from .folder import RunFolder
from .resume import stored_shape

_log = logging.getLogger(__name__)


class Origin(NamedTuple):
    config: TrainConfig  # with the settings that the drafter brings
    inputs: dict[str, Any]  # for the checkpoints, and for processes to compare
    shape: DrafterConfig | None = None
    weights: dict[str, Tensor] | None = None


def origin_of(config: TrainConfig, record: Record | None) -> Origin:
    """Find the drafter that a run begins with: a checkpoint's, that of --init, or none."""
    if record:
        return _resumed(config, record)
    if config.init is None:
        return Origin(config, {"init": None})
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
    window = drafter.config.used_window or 0
    _log.info("Starting from %s, with --sliding-window %d", config.init, window)
    shape = _continued_shape(drafter.config, config)
    if config.architecture and config.architecture != shape.architecture:
        shape = _upgraded_shape(shape, config.architecture)
        weights = initial_weights(shape, config.seed, kept=weights)
    config = dataclasses.replace(config, sliding_window=window)
    return Origin(config, {"init": digest.hexdigest()[:16]}, shape, weights)


def _resumed(config: TrainConfig, record: Record) -> Origin:
    """Take the origin from the checkpoint, since the drafter of --init may be gone."""
    if config.init and not record.inputs.get("init"):
        raise InputError("this run began without --init: leave that out, or choose another --out")
    with contextlib.suppress(InputError):  # only the leader has the folder
        first = read_config_file(RunFolder(config.out).config).get("init")
        if stored_settings(config).get("init") not in (None, first):
            _log.warning("--init is not read on resuming: this run began with %s.", first)
        config = dataclasses.replace(config, init=first)
    return Origin(config, {"init": record.inputs.get("init")}, stored_shape(record))


def _continued_shape(stored: DrafterConfig, config: TrainConfig) -> DrafterConfig:
    """Check the settings against the stored shape, of which only the block size may change."""
    window = stored.used_window or 0
    pairs: dict[str, tuple[Any, Any]] = {
        "layers": (config.layers, len(stored.layer_types)),
        "taps": (config.taps and _listed(config.taps), _listed(stored.target_layer_ids)),
        "mask_token_id": (config.mask_token_id, stored.mask_token_id),
        "intermediate_size": (config.intermediate_size, stored.intermediate_size),
    }
    if window or len(stored.layer_types) > 1:  # a lone full layer is what any window gives
        pairs["sliding_window"] = config.sliding_window, window
    for name, (given, kept) in pairs.items():
        if given not in (None, kept):
            raise InputError(
                f"the drafter of --init was trained with {flag(name)} {kept}, not {given}: leave "
                "that setting out"
            )
    block_size = config.block_size or stored.block_size
    if 0 < window < block_size:
        raise InputError(f"--block-size must be at most the drafter's sliding window, {window}")
    return dataclasses.replace(stored, block_size=block_size)


def _upgraded_shape(stored: DrafterConfig, architecture: str) -> DrafterConfig:
    if stored.architecture != "dflash":
        raise InputError(
            f"the drafter of --init is {stored.architecture}, and only dflash can become "
            f"{architecture}: leave --architecture out"
        )
    _log.info("Upgrading it from dflash to %s", architecture)
    return with_architecture(stored, architecture, is_trained=True)


def check_mask_token(shape: DrafterConfig, samples: TokenStore) -> None:
    if samples.used_tokens[shape.mask_token_id]:
        _log.warning(
            "The data contains token %d, which the drafter of --init takes for a masked slot. It "
            "will draft worse after that token; training without --init picks an unused one.",
            shape.mask_token_id,
        )


def _listed(taps: Sequence[int]) -> str:
    return ",".join(map(str, taps))
