"""Chooses how the drafter's step runs: its shape buckets, FP8 and CUDA graphs."""

import dataclasses
import logging
import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from .._base.devices import has_fp8, resolve_dtype
from .._base.errors import InputError
from .._concurrency.compiling import FOR_CUDA_GRAPHS, missing_patches
from .._data.token_store import TokenStore
from .._drafters.architectures import build_drafter
from .._drafters.config import DrafterConfig
from .._drafters.linear import FP8_MULTIPLE
from .._settings.training import TrainConfig
from .packing import ShapeBuckets

if TYPE_CHECKING:
    from .plan import Hardware

_log = logging.getLogger(__name__)

# About 80 ms on an H100. With less work in a chunk, launching it takes a large part of that time.
_MOST_GRAPHED_FLOPS = 5e13
_MOST_UNGRAPHED_THREADS = 4  # with more, their launches queue for the GIL
_LEAST_GRAPHED_SLOTS, _GRAPHED_CHUNKS = 2048, 4
_LEAST_FP8_WIDTH = 2048  # at 576, FP8 saves a twentieth of the step


class StepOptions(NamedTuple):
    buckets: ShapeBuckets
    fp8: str
    cuda_graphs: bool


def choose_step_options(
    config: TrainConfig, hardware: "Hardware", drafter: DrafterConfig, samples: TokenStore
) -> StepOptions:
    recipe, size, longest = hardware.recipe, drafter.block_size, max(samples.lengths)
    share = math.ceil(hardware.batch_size / (len(hardware.drafter_devices) * hardware.launch.size))
    tokens = max(longest, min(share * longest, recipe.chunk_slots))
    blocks = min(share * min(recipe.anchors, longest), max(recipe.chunk_slots // size, 1))
    static = hardware.compile_layers or hardware.drafter_on_gpu
    buckets = ShapeBuckets.up_to(tokens, blocks, size, static=static)

    usual = share * float(np.minimum(samples.candidate_counts, recipe.anchors).mean())
    graphs = config.cuda_graphs
    if graphs is None:
        is_possible = hardware.drafter_on_gpu and hardware.compile_layers
        threads = len(hardware.target_devices) + len(hardware.drafter_devices)
        graphs = is_possible and _do_graphs_pay(drafter, min(usual, blocks) * size, threads)
    if graphs:  # more chunks then cost little, so a small size serves, and one for the rest
        wanted = max(2 ** round(math.log2(usual / _GRAPHED_CHUNKS)), _LEAST_GRAPHED_SLOTS // size)
        sizes = ShapeBuckets.up_to(tokens, min(wanted, blocks), size, static=True).chunk_blocks
        buckets = dataclasses.replace(buckets, chunk_blocks=sizes[:2])
    return StepOptions(buckets, _fp8(config, hardware, drafter), graphs)


def _do_graphs_pay(drafter: DrafterConfig, slots: float, threads: int) -> bool:
    layers = sum(weight.numel() for weight in build_drafter(drafter).layers.parameters())
    flops = slots * (6 * layers + 4 * drafter.vocab_size * drafter.hidden_size)
    if flops > _MOST_GRAPHED_FLOPS and threads <= _MOST_UNGRAPHED_THREADS:
        return False
    if missing := missing_patches(FOR_CUDA_GRAPHS):
        _log.warning("Training is slower without CUDA graphs: the patch %s.", missing[0])
    return not missing


def _fp8(config: TrainConfig, hardware: "Hardware", drafter: DrafterConfig) -> str:
    """Return the --fp8 that was given, or by default the most that can run, where that pays."""
    devices = hardware.drafter_devices
    needs = {each: _fp8_needs(each, config, devices, drafter) for each in ("all", "head")}
    if config.fp8:
        if lack := needs.get(config.fp8):
            raise InputError(f"--fp8 needs {lack}")
        return config.fp8
    pays = hardware.compile_layers and drafter.hidden_size >= _LEAST_FP8_WIDTH
    return next((each for each, lack in needs.items() if pays and not lack), "off")


def _fp8_needs(
    fp8: str, config: TrainConfig, devices: list[torch.device], drafter: DrafterConfig
) -> str | None:
    present = [each for each in devices if (each.index or 0) < torch.cuda.device_count()]
    has_cards = devices[0].type == "cuda" and all(map(has_fp8, present))  # dry runs name any
    if resolve_dtype(config.dtype, devices[0]) != torch.bfloat16 or not has_cards:
        return "bfloat16, and drafter GPUs of compute capability 8.9 or more"
    if config.vocabulary != "full":
        return "--vocabulary full"
    for name in ("vocab_size", "hidden_size", *["intermediate_size"] * (fp8 == "all")):
        if (size := getattr(drafter, name)) % FP8_MULTIPLE:
            return f"a {name} that {FP8_MULTIPLE} divides, not {size}"
    return None
