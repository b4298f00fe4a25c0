"""Turn settings into a full plan, with defaults that fit the target and the machine.

Every check that can be made without the target's weights is made here.
"""

import dataclasses
import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .._base.devices import GIB, check_cpu_compiler, dtype_name, resolve_dtype, resolve_roles
from .._base.errors import InputError
from .._base.launch import Launch
from .._data.mixing import mix_of
from .._data.schedule import Schedule
from .._data.token_store import Sample, TokenStore
from .._drafters.config import DrafterConfig
from .._drafters.position_weights import PositionWeights, position_weights
from .._settings.recipes import RECIPES, Recipe
from .._settings.training import SLIDING_WINDOW, WARMUP_RATIO, TrainConfig
from .._target.info import TargetInfo
from .._target.placement import Placement
from .drafter_shape import drafter_config
from .memory import DrafterMemory
from .optimizer import learning_rate_at
from .packing import Document, ShapeBuckets, assign_largest_first
from .step_options import choose_step_options
from .target_options import choose_target_options
from .warm_start import check_mask_token

_log = logging.getLogger(__name__)

_MOST_CHUNK_VALUES = 2**26  # slots times width, by default
# For --hidden-states: the default threads, and the tokens that each asks for at once.
_READERS, _READER_TOKENS = 4, 8192
_BY_RECIPE = ("epochs", "learning_rate", "max_length", "anchors", "position_weights", "chunk_slots")


@dataclass(frozen=True)
class Hardware:
    """The devices, and the choices that follow from them before any data is read."""

    launch: Launch
    target_devices: list[torch.device]
    drafter_devices: list[torch.device]
    recipe: Recipe  # the device's defaults, with any of `_BY_RECIPE` that the settings give
    compile_layers: bool
    batch_size: int
    max_length: int

    @property
    def drafter_on_gpu(self) -> bool:
        return self.drafter_devices[0].type == "cuda"


def choose_hardware(
    config: TrainConfig, target: TargetInfo, launch: Launch | None = None, is_resumed: bool = False
) -> Hardware:
    launch = launch or Launch()
    if config.hidden_states and target.adapter:
        raise InputError(
            f"--hidden-states cannot use {target.name}, which is a PEFT adapter: merge it, and "
            "serve and name the merged model"
        )
    targets = config.target_devices or (["cpu"] * _READERS if config.hidden_states else None)
    target_devices, drafter_devices = resolve_roles(
        targets, config.drafter_devices, may_be_absent=config.dry_run
    )
    recipe, on_gpu = RECIPES[drafter_devices[0].type], drafter_devices[0].type == "cuda"
    if on_gpu and recipe.chunk_slots * target.config.hidden_size > _MOST_CHUNK_VALUES:
        recipe = dataclasses.replace(recipe, chunk_slots=recipe.chunk_slots // 2)
    given = {name: value for name in _BY_RECIPE if (value := getattr(config, name))}
    recipe = dataclasses.replace(recipe, **given)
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

    if not config.dry_run:
        target.check_kernels(target_devices, config.allow_slow_kernels)
    max_length = target.longest_sample(recipe.max_length)
    return Hardware(
        launch, target_devices, drafter_devices, recipe, compile_layers, batch_size, max_length
    )


@dataclass(frozen=True, kw_only=True)
class Plan(Hardware):
    config: TrainConfig
    target: TargetInfo
    drafter: DrafterConfig
    samples: TokenStore
    longest_sample: int
    schedule: Schedule
    steps: range  # that are left to take, from 0
    placements: dict[torch.device, Placement]  # by the device of a target thread
    target_dtype: torch.dtype
    drafter_dtype: torch.dtype
    buckets: ShapeBuckets
    fp8: str
    cuda_graphs: bool  # for the drafter
    target_graphs: bool
    target_tokens: int  # that one pass of a target takes, unless a sample is longer
    position_weights: PositionWeights
    bytes_per_token: int
    queue_bytes: int

    @property
    def compile_target(self) -> bool:
        return self.target_devices[0].type == "cuda" and self.config.compile is not False

    @property
    def longest_pass(self) -> int:
        """The most tokens in one pass of a target that packs samples."""
        return max(self.target_tokens, self.longest_sample)

    @property
    def warmup_ratio(self) -> float:
        return WARMUP_RATIO if self.config.warmup_ratio is None else self.config.warmup_ratio

    def device_pairs(self) -> list[tuple[torch.device, torch.device]]:
        """List the devices that exchange data, but for those within a spread target."""
        host = [(device, torch.device("cpu")) for device in self.target_devices]
        senders = [self.target_devices[0], *self.drafter_devices]
        return [*host, *itertools.product(senders, self.drafter_devices)]

    def learning_rate_at(self, step: int) -> float:
        peak, steps = self.recipe.learning_rate, self.schedule.steps
        return learning_rate_at(step, steps, peak, self.warmup_ratio)

    def sample_at(self, position: int) -> Sample:
        return self.samples[self.schedule.sample_at(position)]

    def document_at(self, position: int) -> Document:
        sample = self.sample_at(position)
        return Document(sample, self.schedule.anchors_at(position, sample, self.recipe.anchors))

    def length_at(self, position: int) -> int:
        return self.samples.lengths[self.schedule.sample_at(position)]

    def assign(self, positions: Sequence[int], workers: int) -> list[list[int]]:
        """Split samples among workers, balanced by their numbers of blocks."""
        candidates = self.samples.candidate_counts
        anchors, index_at = self.recipe.anchors, self.schedule.sample_at
        blocks = {at: min(candidates[index_at(at)], anchors) for at in positions}
        # In the queue's order: a later sample may have no room until an earlier one is taken.
        return list(map(sorted, assign_largest_first(blocks, workers)))

    def own_positions(self, step: int) -> list[int]:
        """This process's share of the step's batch."""
        return self.assign(self.schedule.positions(step), self.launch.size)[self.launch.rank]

    def positions_left(self) -> Iterator[int]:
        return (position for step in self.steps for position in self.own_positions(step))

    def resolved(self) -> TrainConfig:
        """The settings, with the defaults that were chosen."""
        drafter, config = self.drafter, self.config
        listed = [gpu for each in self.target_devices for gpu in self.placements[each].devices]
        chosen: dict[str, Any] = {name: getattr(self.recipe, name) for name in _BY_RECIPE} | {
            "target": self.target.name,
            "epochs": self.recipe.epochs if self.config.steps is None else None,
            "target_devices": list(map(str, listed)),
            "drafter_devices": list(map(str, self.drafter_devices)),
            "batch_size": self.batch_size,
            "architecture": drafter.architecture,
            "block_size": drafter.block_size,
            "optimizer": config.optimizer or "adamw",
            "warmup_ratio": self.warmup_ratio,
            "weight_decay": config.weight_decay or 0.0,
            "sliding_window": SLIDING_WINDOW
            if config.sliding_window is None
            else config.sliding_window,
            "intermediate_size": drafter.intermediate_size,
            "layers": len(drafter.layer_types),
            "taps": list(drafter.target_layer_ids),
            **self.position_weights.settings(),
            "mask_token_id": drafter.mask_token_id,
        }
        if self.target_devices[0].type == self.drafter_devices[0].type:  # or each has its own
            chosen["dtype"] = dtype_name(self.drafter_dtype)
            chosen["compile"] = self.compile_layers
        return dataclasses.replace(self.config, **chosen)

    def describe(self) -> str:
        drafter, size = self.drafter, self.launch.size
        processes = f" in each of {size} processes" if size > 1 else ""
        where = f"in {dtype_name(self.target_dtype)}, on {', '.join(map(str, self.target_devices))}"
        if self.config.hidden_states:
            where = f"without its layers, and {len(self.target_devices)} threads that read states"
        graphs = ("off", "for the drafter", "for both")[self.cuda_graphs + self.target_graphs]
        return (
            f"Target: {self.target.name} {where}; taps {list(drafter.target_layer_ids)}\n"
            f"Drafter: {drafter.architecture}, depth {len(drafter.layer_types)}, "
            f"block size {drafter.block_size}, "
            f"{'compiled' if self.compile_layers else 'eager'} layers in "
            f"{dtype_name(self.drafter_dtype)}, on {', '.join(map(str, self.drafter_devices))}\n"
            f"Step: FP8 {self.fp8}, CUDA graphs {graphs}\n"
            f"Run: {self.schedule.steps} steps of {self.batch_size} samples, up to "
            f"{self.recipe.anchors} anchors each; queue of {self.queue_bytes / GIB:.2g} GiB"
        ) + processes


def make_plan(
    config: TrainConfig,
    target: TargetInfo,
    hardware: Hardware,
    samples: TokenStore,
    first_step: int = 0,
    continued: DrafterConfig | None = None,
) -> Plan:
    """Plan a run over `samples`. `continued` is the shape of a stored drafter."""
    recipe, launch, batch_size = hardware.recipe, hardware.launch, hardware.batch_size
    drafter_devices = hardware.drafter_devices
    if continued and not first_step:
        check_mask_token(continued, samples)
    drafter = continued or drafter_config(config, recipe, target, samples)
    length = recipe.epochs * len(samples) if config.steps is None else config.steps * batch_size
    mix = mix_of(samples.origins.datasets, config.data_weights)
    schedule = Schedule(len(samples), length, batch_size, config.seed, mix)
    if (steps := schedule.steps) < first_step:
        raise InputError(f"the run has taken {first_step} steps, and cannot end at {steps}")
    own_batch = math.ceil(batch_size / launch.size)

    drafter_dtype = resolve_dtype(config.dtype, drafter_devices[0])
    states = len(drafter.target_layer_ids) + (config.labels == "target")
    bytes_per_token = states * drafter.hidden_size * drafter_dtype.itemsize
    longest_sample = max(samples.lengths)
    most_tokens = max(steps - first_step, 1) * own_batch * longest_sample
    buckets, fp8, cuda_graphs = choose_step_options(config, hardware, drafter, samples)
    placements, target_tokens, target_graphs = choose_target_options(
        config,
        target,
        hardware.target_devices,
        longest_sample=longest_sample,
        most_tokens=most_tokens,
        states=states,
        drafter_bytes=DrafterMemory(config, drafter, buckets, drafter_dtype, drafter_devices).on,
        wants_graphs=cuda_graphs and not config.hidden_states,
    )
    target_devices = [placement.device for placement in placements]
    if config.hidden_states:
        target_tokens = min(_READER_TOKENS, own_batch * longest_sample)
    target_tokens = min(target_tokens, most_tokens)
    passes = 2 * len(target_devices)  # each target starts one while its last is on the way
    largest = longest_sample * bytes_per_token
    queue_bytes = largest * own_batch + passes * max(largest, target_tokens * bytes_per_token)
    if config.queue_gib is not None:
        queue_bytes = int(config.queue_gib * GIB)
    if queue_bytes < largest:
        raise InputError(f"--queue-gib is below the longest sample's {largest / GIB:.3g} GiB")

    weighting = "decay" if config.loss_decay else recipe.position_weights
    return Plan(
        **vars(dataclasses.replace(hardware, target_devices=target_devices)),
        placements={placement.device: placement for placement in placements},
        config=config,
        target=target,
        drafter=drafter,
        samples=samples,
        longest_sample=longest_sample,
        schedule=schedule,
        steps=range(first_step, steps),
        target_dtype=placements[0].dtype,
        drafter_dtype=drafter_dtype,
        buckets=buckets,
        fp8=fp8,
        cuda_graphs=cuda_graphs,
        target_graphs=target_graphs,
        target_tokens=min(target_tokens, queue_bytes // bytes_per_token // passes),
        position_weights=position_weights(weighting, drafter.block_size, config.loss_decay),
        bytes_per_token=bytes_per_token,
        queue_bytes=queue_bytes,
    )
