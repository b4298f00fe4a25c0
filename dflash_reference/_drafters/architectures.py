"""The table of architectures, and building what a config describes."""

from collections.abc import Mapping

import torch
from torch import Tensor

from .backbone import Drafter
from .config import DrafterConfig
from .dflash import DFLASH
from .dflash2 import DFLASH2
from .dspark import DSPARK

ARCHITECTURES = {"dflash": DFLASH, "dflash2": DFLASH2, "dspark": DSPARK}
_SAMPLED_ROWS = 1024


def with_architecture(dflash: DrafterConfig, name: str, is_trained: bool = False) -> DrafterConfig:
    """Extend a DFlash drafter's config to the named architecture's."""
    kind = ARCHITECTURES[name].config
    return kind(**{**vars(dflash), "architecture": name, **kind.fitting(dflash, is_trained)})


def build_drafter(config: DrafterConfig, weights: Mapping[str, Tensor] | None = None) -> Drafter:
    """Build a drafter that holds `weights`, or without them one on the meta device."""
    with torch.device("meta"):
        drafter = ARCHITECTURES[config.architecture].model(config)
    if weights is not None:
        drafter.load_state_dict(weights, assign=True)
    return drafter


def initial_weights(
    config: DrafterConfig, seed: int, kept: Mapping[str, Tensor] | None = None
) -> dict[str, Tensor]:
    """Draw the fp32 weights that `kept` lacks, from a generator that no other thread disturbs."""
    drafter, generator = build_drafter(config), torch.Generator().manual_seed(seed % 2**64)
    return {
        name: kept[name]
        if kept and name in kept
        else drafter.initial_weight(name, weight.shape, generator)
        for name, weight in drafter.named_parameters()
    }


def new_weights(config: DrafterConfig, seed: int, head: Tensor) -> dict[str, Tensor]:
    """Draw all weights, with a final norm under which the head's first logits are at most about 1.

    Larger ones make the first loss several times that of chance, and the first steps undo that.
    """
    weights = initial_weights(config, seed)
    rows = head[:: max(len(head) // _SAMPLED_ROWS, 1)].to("cpu", torch.float64)
    weights["norm.weight"] /= max(round(float(rows.norm(dim=1).mean()), 1), 1)
    return weights
