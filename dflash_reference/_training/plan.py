"""Turn settings into a full plan, with defaults that fit the target and the machine.

Every check that can be made without the target's weights is made here.
"""

import dataclasses
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .._base.devices import check_cpu_compiler, dtype_name, has_fp8, resolve_dtype, resolve_roles
from .._base.errors import InputError
from .._base.launch import Launch
from .._data.schedule import Schedule
from .._data.token_store import Sample, TokenStore
from .._drafters.config import DrafterConfig
from .._drafters.linear import FP8_MULTIPLE
from .._drafters.position_weights import PositionWeights, position_weights
from .._settings.recipes import RECIPES, Recipe
from .._settings.training import TrainConfig
from .._target.info import TargetInfo
from .drafter_shape import drafter_config
from .packing import ShapeBuckets
from .warm_start import check_mask_token

_log = logging.getLogger(__name__)

GIB = 2**30


class Hardware(NamedTuple):
    launch: Launch
    target_devices: list[torch.device]
    drafter_devices: list[torch.device]
    recipe: Recipe
    compile_layers: bool
    batch_size: int
    max_length: int


def choose_hardware(
    config: TrainConfig, target: TargetInfo, launch: Launch | None = None, is_resumed: bool = False
) -> Hardware:
    launch = launch or Launch()
    target_devices, drafter_devices = resolve_roles(config.target_devices, config.drafter_devices)
    recipe, on_gpu = RECIPES[drafter_devices[0].type], drafter_devices[0].type == "cuda"
    if config.compile and not on_gpu:
        check_cpu_compiler()
    compile_layers = on_gpu if config.compile is None else config.compile
    if config.cuda_graphs and not (on_gpu and compile_layers):
        raise InputError("--cuda-graphs needs compiled layers, on drafter devices that are GPUs")
    threads = len(drafter_devices) * launch.size
    batch_size = config.batch_size or max(recipe.batch_size, threads)
    if batch_size < threads:
        problem = f"--batch-size {batch_size} leaves some of {threads} drafter threads idle"
        if not is_resumed:
            raise InputError(problem)
        _log.warning("The run's %s.", problem)

    target.check_kernels(target_devices, config.allow_slow_kernels)
    max_length = target.longest_sample(config.max_length or recipe.max_length)
    return Hardware(
        launch, target_devices, drafter_devices, recipe, compile_layers, batch_size, max_length
    )


@dataclass(frozen=True, kw_only=True)
class Plan:
    config: TrainConfig
    target: TargetInfo
    drafter: DrafterConfig
    samples: TokenStore
    max_length: int
    longest_sample: int
    schedule: Schedule
    steps: range  # that are left to take, from 0
    launch: Launch
    target_devices: list[torch.device]
    drafter_devices: list[torch.device]
    target_dtype: torch.dtype
    drafter_dtype: torch.dtype
    compile_layers: bool
    buckets: ShapeBuckets
    target_tokens: int  # that one pass of a target takes, unless a sample is longer
    anchors: int
    learning_rate: float
    position_weights: PositionWeights
    bytes_per_token: int
    queue_bytes: int

    @property
    def compile_target(self) -> bool:
        return self.target_devices[0].type == "cuda" and self.config.compile is not False

    def sample_at(self, position: int) -> Sample:
        return self.samples[self.schedule.sample_at(position)]

    def length_at(self, position: int) -> int:
        return self.samples.lengths[self.schedule.sample_at(position)]

    def assign(self, positions: Sequence[int], workers: int) -> list[list[int]]:
        """Split samples among workers: the largest first, to the least loaded worker."""
        candidates = self.samples.candidate_counts
        blocks = {
            at: min(candidates[self.schedule.sample_at(at)], self.anchors) for at in positions
        }
        shares: list[list[int]] = [[] for _ in range(workers)]
        loads = [0] * workers
        for position in sorted(blocks, key=lambda position: -blocks[position]):
            worker = loads.index(min(loads))
            shares[worker].append(position)
            loads[worker] += blocks[position]
        # In the queue's order: a later sample may have no room until an earlier one is taken.
        return list(map(sorted, shares))

    def own_positions(self, step: int) -> list[int]:
        """This process's share of the step's batch."""
        return self.assign(self.schedule.positions(step), self.launch.size)[self.launch.rank]

    def positions_left(self) -> Iterator[int]:
        return (position for step in self.steps for position in self.own_positions(step))

    def resolved(self) -> TrainConfig:
        """The settings, with the defaults that were chosen."""
        config, drafter = self.config, self.drafter
        recipe = RECIPES[self.drafter_devices[0].type]
        chosen: dict[str, Any] = {
            "target": self.target.name,
            "epochs": config.epochs or (recipe.epochs if config.steps is None else None),
            "target_devices": list(map(str, self.target_devices)),
            "drafter_devices": list(map(str, self.drafter_devices)),
            "batch_size": self.schedule.batch_size,
            "learning_rate": self.learning_rate,
            "max_length": config.max_length or recipe.max_length,
            "anchors": self.anchors,
            "block_size": drafter.block_size,
            "layers": len(drafter.layer_types),
            "taps": list(drafter.target_layer_ids),
            **self.position_weights.settings(),
            "mask_token_id": drafter.mask_token_id,
            "chunk_slots": config.chunk_slots or recipe.chunk_slots,
        }
        if self.target_devices[0].type == self.drafter_devices[0].type:  # or each has its own
            chosen["dtype"] = dtype_name(self.drafter_dtype)
            chosen["compile"] = self.compile_layers
        return dataclasses.replace(config, **chosen)

    def describe(self) -> str:
        drafter = self.drafter
        return (
            f"Target: {self.target.name} in {self.target_dtype}, on "
            f"{', '.join(map(str, self.target_devices))}; taps {list(drafter.target_layer_ids)}\n"
            f"Drafter: depth {len(drafter.layer_types)}, block size {drafter.block_size}, "
            f"{'compiled' if self.compile_layers else 'eager'} layers in {self.drafter_dtype}, on "
            f"{', '.join(map(str, self.drafter_devices))}\n"
            f"Run: {self.schedule.steps} steps of {self.schedule.batch_size} samples, up to "
            f"{self.anchors} anchors each; queue of {self.queue_bytes / GIB:.2g} GiB"
            + f" in each of {self.launch.size} processes"
            * (self.launch.size > 1)
        ).replace("in torch.", "in ")


def make_plan(
    config: TrainConfig,
    target: TargetInfo,
    hardware: Hardware,
    samples: TokenStore,
    first_step: int = 0,
    continued: DrafterConfig | None = None,
) -> Plan:
    """Plan a run over `samples`. `continued` is the shape of a warm start's drafter."""
    recipe, launch, batch_size = hardware.recipe, hardware.launch, hardware.batch_size
    target_devices, drafter_devices = hardware.target_devices, hardware.drafter_devices
    if continued:
        check_mask_token(continued, samples)
    drafter = continued or drafter_config(config, recipe, target, samples)
    if config.steps is None:
        length = (config.epochs or recipe.epochs) * len(samples)
    else:
        length = config.steps * batch_size
    schedule = Schedule(len(samples), length, batch_size, config.seed)
    if schedule.steps < first_step:
        raise InputError(
            f"the run has taken {first_step} steps, and cannot end at {schedule.steps}"
        )
    own_batch = math.ceil(batch_size / launch.size)

    drafter_dtype = resolve_dtype(config.dtype, drafter_devices[0])
    states = len(drafter.target_layer_ids) + (config.labels == "target")
    bytes_per_token = states * drafter.hidden_size * drafter_dtype.itemsize
    longest_sample = max(samples.lengths)
    # Launching a pass takes the GIL for the same time whatever its length, so many threads need
    # longer passes.
    target_tokens = RECIPES[target_devices[0].type].target_tokens * (1 + (len(target_devices) > 2))
    target_tokens = min(target_tokens, own_batch * longest_sample)
    passes = 2 * len(target_devices)  # each target starts one while its last is on the way
    largest = longest_sample * bytes_per_token
    queue_bytes = largest * own_batch + passes * max(largest, target_tokens * bytes_per_token)
    if config.queue_gib is not None:
        queue_bytes = int(config.queue_gib * GIB)
    if queue_bytes < largest:
        raise InputError(f"--queue-gib is below the longest sample's {largest / GIB:.3g} GiB")
    if config.fp8 != "off":
        _check_fp8(config, drafter, drafter_devices, drafter_dtype)

    anchors = config.anchors or recipe.anchors
    share = math.ceil(batch_size / (len(drafter_devices) * launch.size))
    chunk_slots = config.chunk_slots or recipe.chunk_slots
    buckets = ShapeBuckets.up_to(
        tokens=max(longest_sample, min(share * longest_sample, chunk_slots)),
        blocks=min(share * min(anchors, longest_sample), max(chunk_slots // drafter.block_size, 1)),
        block_size=drafter.block_size,
        static=hardware.compile_layers or drafter_devices[0].type == "cuda",
    )
    weighting = "decay" if config.loss_decay else config.position_weights or recipe.position_weights
    return Plan(
        config=config,
        target=target,
        drafter=drafter,
        samples=samples,
        max_length=hardware.max_length,
        longest_sample=longest_sample,
        schedule=schedule,
        steps=range(first_step, schedule.steps),
        launch=launch,
        target_devices=target_devices,
        drafter_devices=drafter_devices,
        target_dtype=resolve_dtype(config.dtype, target_devices[0]),
        drafter_dtype=drafter_dtype,
        compile_layers=hardware.compile_layers,
        buckets=buckets,
        target_tokens=min(target_tokens, queue_bytes // bytes_per_token // passes),
        anchors=anchors,
        learning_rate=config.learning_rate or recipe.learning_rate,
        position_weights=position_weights(weighting, drafter.block_size, config.loss_decay),
        bytes_per_token=bytes_per_token,
        queue_bytes=queue_bytes,
    )


def _check_fp8(
    config: TrainConfig, drafter: DrafterConfig, devices: list[torch.device], dtype: torch.dtype
) -> None:
    if dtype != torch.bfloat16 or not all(map(has_fp8, devices)):
        raise InputError("--fp8 needs bfloat16, and drafter GPUs of compute capability 8.9 or more")
    if config.vocabulary != "full":
        raise InputError("--fp8 needs --vocabulary full")
    mlp = ["intermediate_size"] if config.fp8 == "all" else []
    for name in ("vocab_size", "hidden_size", *mlp):
        if (size := getattr(drafter, name)) % FP8_MULTIPLE:
            raise InputError(f"--fp8 needs a {name} that {FP8_MULTIPLE} divides, not {size}")
