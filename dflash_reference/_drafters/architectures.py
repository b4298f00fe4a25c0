"""The table of architectures, and building what a config describes."""

from collections.abc import Mapping

import torch
from torch import Tensor

from .backbone import Drafter
from .config import DrafterConfig
from .dflash import DFLASH

ARCHITECTURES = {"dflash": DFLASH}


def build_drafter(config: DrafterConfig, weights: Mapping[str, Tensor] | None = None) -> Drafter:
    """Build a drafter that holds `weights`, or without them one on the meta device."""
    with torch.device("meta"):
        drafter = ARCHITECTURES[config.architecture].model(config)
    if weights is not None:
        drafter.load_state_dict(weights, assign=True)
    return drafter


def initial_weights(config: DrafterConfig, seed: int) -> dict[str, Tensor]:
    """Draw fp32 weights, from a generator of their own that no other thread can disturb."""
    drafter, generator = build_drafter(config), torch.Generator().manual_seed(seed % 2**64)
    return {
        name: drafter.initial_weight(name, weight.shape, generator)
        for name, weight in drafter.named_parameters()
    }
