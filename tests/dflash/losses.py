"""The position weights, written out slot by slot."""

import math

from dflash_reference._drafters.architectures import ARCHITECTURES
from dflash_reference._drafters.position_weights import Decay, Dpace


def slot_weights(losses, decay):
    """For one block's losses by slot. Without a decay, D-PACE's."""
    if decay:
        return {slot: math.exp((1 - slot) / decay) for slot in losses}
    smoothed = {slot: (1 + math.exp(-loss.item())) / 2 for slot, loss in losses.items()}
    reached = {end: math.prod(smoothed[at] for at in losses if at <= end) for end in losses}
    return {slot: sum(reached[end] for end in losses if end >= slot) for slot in losses}


def objective(config, decay, head_rows):
    weights = Decay(decay) if decay else Dpace()
    return ARCHITECTURES[config.architecture].objective(config, weights, head_rows)
