"""Training that continues from an existing drafter, whose shape then overrules the defaults."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from .._config import TrainConfig, flag
from .._data.samples import SampleStore
from .._errors import InputError
from .._model.config import DrafterConfig
from .._target import TargetInfo

_log = logging.getLogger(__name__)


def continued_shape(
    stored: DrafterConfig, config: TrainConfig, target: TargetInfo
) -> DrafterConfig:
    """Only the block size may change: the weights have learned all the rest."""
    target.check_fits(stored)
    window = stored.used_window or 0
    pairs: dict[str, tuple[Any, Any]] = {
        "layers": (config.layers, len(stored.layer_types)),
        "taps": (config.taps and _listed(config.taps), _listed(stored.target_layer_ids)),
        "mask_token_id": (config.mask_token_id, stored.mask_token_id),
        "sliding_window": (config.sliding_window, window),
    }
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


def check_mask_token(shape: DrafterConfig, samples: SampleStore) -> None:
    if samples.used_tokens[shape.mask_token_id]:
        _log.warning(
            "The data contains token %d, which the drafter of --init takes for a masked slot. It "
            "will draft worse after that token; training without --init picks an unused one.",
            shape.mask_token_id,
        )


def _listed(taps: Sequence[int]) -> str:
    return ",".join(map(str, taps))
