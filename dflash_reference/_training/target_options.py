"""Chooses how the target runs: on which devices, in passes of what length, and as CUDA graphs."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from .._base.devices import gpus_among, resolve_dtype
from .._settings.recipes import RECIPES
from .._settings.training import TrainConfig
from .._target.info import TargetInfo
from .._target.placement import Placement, place, room_on, weight_bytes
from .memory import pass_bytes


class TargetOptions(NamedTuple):
    placements: list[Placement]  # one for each thread
    pass_tokens: int
    cuda_graphs: bool


def choose_target_options(
    config: TrainConfig,
    target: TargetInfo,
    devices: list[torch.device],
    *,
    longest_sample: int,
    most_tokens: int,
    states: int,
    drafter_bytes: Callable[[torch.device], int],
    wants_graphs: bool,
) -> TargetOptions:
    """`states` counts a token's hidden states, and `most_tokens` bounds the whole run's tokens."""
    dtype = resolve_dtype(config.dtype, devices[0])
    if devices[0].type != "cuda":
        placements = [Placement(device, dtype) for device in devices]
        return TargetOptions(placements, RECIPES["cpu"].target_tokens, False)
    size = weight_bytes(target, dtype)

    def pass_tokens(graphs: bool, threads: int = len(devices)) -> int:
        """Launching a pass takes the GIL as long at any length, so many threads take long ones."""
        return RECIPES["cuda"].target_tokens * (1 if graphs else min(math.ceil(threads / 2), 3))

    def room(gpu: torch.device, graphs: bool, most_gib: float | None = config.target_gib) -> int:
        tokens = min(max(pass_tokens(graphs), longest_sample), most_tokens)
        passes = devices.count(gpu) * pass_bytes(target, tokens, states, dtype, graphs)
        return room_on(gpu, passes + drafter_bytes(gpu), most_gib)

    graphs = wants_graphs and dtype == torch.bfloat16 and target.can_pack(None) and target.is_dense
    for gpu in gpus_among(devices):  # --target-gib limits the weights, and says nothing of the rest
        graphs = graphs and size <= min(room(gpu, True), room(gpu, True, most_gib=None))
    placements = place(size, devices, dtype, lambda gpu: room(gpu, graphs))
    return TargetOptions(placements, pass_tokens(graphs, len(placements)), graphs)
