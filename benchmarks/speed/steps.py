"""The drafter's step, ours and the peers', with its peak memory."""

import dataclasses
import gc
import traceback
from collections.abc import Callable
from pathlib import Path

import torch
import torch._functorch.config
from common import DEVICE, GIB, ON_GPU, QWEN3_8B, REFERENCE, TOY, peak_gib, seconds_per_call
from drafter_steps import OurStep, SpecForgeStep, SpeculatorsStep, Step
from worker import Link

import torch_threadsafe_compile
from dflash_reference._base.devices import has_fp8
from dflash_reference._concurrency.compiling import compiler_settings
from dflash_reference._drafters.architectures import with_architecture

_SIZES = {"reference": REFERENCE if ON_GPU else TOY, "8B": QWEN3_8B if ON_GPU else TOY}
_PEERS = {"speculators": SpeculatorsStep, "SpecForge": SpecForgeStep}
_OUR_GIB, _PEER_GIB = {"reference": 36, "8B": 25}, {"reference": 65, "8B": 27}
_COMPILING_GIB = 17
_TIMED_CALLS = 6 if ON_GPU else 1


def measure_ours(link: Link, shape: str) -> None:
    """Time `train`'s defaults, and then less FP8."""
    torch_threadsafe_compile.enable()
    link.reserve(_OUR_GIB[shape])
    with compiler_settings(threads=1):
        _measure(link, f"{shape} step, ours", OurStep(_SIZES[shape]))
        for fp8 in ("head", "off") if has_fp8(DEVICE) else ():
            _free_memory()
            _measure(link, f"{shape} step, --fp8 {fp8}", OurStep(_SIZES[shape], fp8=fp8))


def measure_architecture(link: Link, shape: str, architecture: str) -> None:
    torch_threadsafe_compile.enable()
    link.reserve(_OUR_GIB[shape] + 8)  # for its tables, and what else it keeps
    drafter = with_architecture(_SIZES[shape].drafter, architecture)
    with compiler_settings(threads=1):
        step = OurStep(dataclasses.replace(_SIZES[shape], drafter=drafter))
        _measure(link, f"{shape} step, {architecture}", step)


def measure_peer(link: Link, shape: str, peer: str, folder: Path) -> None:
    def make() -> Step:
        return _PEERS[peer](_SIZES[shape], folder)

    if ON_GPU and _PEER_GIB[shape] > 2 * _COMPILING_GIB:
        link.reserve(_COMPILING_GIB + 1)
        _compile_until_memory_runs_out(make)
        _free_memory()
    link.reserve(_PEER_GIB[shape])
    _measure(link, f"{shape} step, {peer}", make())


def _compile_until_memory_runs_out(make: Callable[[], Step]) -> None:
    """Compile the layers, backward too, without keeping most of the card from the other parts."""
    total = torch.cuda.get_device_properties(DEVICE).total_memory
    torch.cuda.set_per_process_memory_fraction(_COMPILING_GIB * GIB / total)
    if hasattr(torch._functorch.config, "force_non_lazy_backward_lowering"):
        torch._functorch.config.force_non_lazy_backward_lowering = True
    try:
        make()()
    except RuntimeError:  # Inductor wraps the error. Any other recurs in the timed step.
        traceback.print_exc(limit=1)
    torch.cuda.set_per_process_memory_fraction(1.0)


def _measure(link: Link, name: str, step: Step) -> None:
    _free_memory()  # that building it took
    seconds_per_call(step, calls=1, warm_ups=0)

    with link.alone():
        # During the warm-up, the kernels that the others have queued come to an end.
        seconds = seconds_per_call(step, _TIMED_CALLS, warm_ups=1)
    link.record(f"{name}: seconds", seconds)
    if ON_GPU:
        link.record(f"{name}: peak GiB", peak_gib())


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
