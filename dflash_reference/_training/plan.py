"""Turn settings into a full plan, with defaults that fit the target and the machine.

Every check that can be made without the target's weights is made here.
"""

import dataclasses
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .._config import TrainConfig
from .._data.counts import Counts
from .._data.samples import Sample, SampleStore
from .._data.schedule import Schedule
from .._data.sources import Source
from .._data.tokenize import tokenize
from .._devices import check_cpu_compiler, has_fp8, resolve_dtype, resolve_roles
from .._errors import InputError
from .._launch import Launch
from .._model.config import FULL, SLIDING, DrafterConfig
from .._model.products import FP8_MULTIPLE
from .._target import TargetInfo
from .shapes import Shapes
from .warm_start import check_mask_token, continued_shape

_log = logging.getLogger(__name__)

GIB = 2**30


@dataclass(frozen=True)
class _Recipe:
    layers: int
    taps: int
    block_size: int
    anchors: int
    max_length: int
    batch_size: int
    epochs: int
    learning_rate: float
    position_weights: str
    chunk_slots: int
    target_tokens: int  # to pack into one pass, unless a sample is longer


# The GPU recipe is the DFlash paper's, with D-PACE. Its batch divides evenly among 1, 2, 3, 4 or
# 6 threads.
RECIPES = {
    "cuda": _Recipe(
        5,
        5,
        16,
        512,
        max_length=3072,
        batch_size=12,
        epochs=6,
        learning_rate=6e-4,
        position_weights="dpace",
        chunk_slots=16384,
        target_tokens=16384,
    ),
    "cpu": _Recipe(
        1,
        3,
        4,
        32,
        max_length=1024,
        batch_size=4,
        epochs=1,
        learning_rate=1e-3,
        position_weights="decay",
        chunk_slots=512,
        target_tokens=0,
    ),
}


@dataclass(frozen=True, kw_only=True)
class Plan:
    config: TrainConfig
    target: TargetInfo
    drafter: DrafterConfig
    samples: SampleStore
    counts: Counts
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
    shapes: Shapes
    target_tokens: int  # that one pass of a target takes, unless a sample is longer
    anchors: int
    learning_rate: float
    loss_decay: float | None  # None for D-PACE
    bytes_per_token: int
    queue_bytes: int

    def sample_at(self, position: int) -> Sample:
        return self.samples[self.schedule.sample_at(position)]

    def length_at(self, position: int) -> int:
        return self.samples.lengths[self.schedule.sample_at(position)]

    def deal(self, positions: Sequence[int], hands: int) -> list[list[int]]:
        """The costliest sample goes first, to the hand with least to do."""
        candidates = self.samples.candidate_counts
        blocks = {
            at: min(candidates[self.schedule.sample_at(at)], self.anchors) for at in positions
        }
        shares: list[list[int]] = [[] for _ in range(hands)]
        loads = [0] * hands
        for position in sorted(blocks, key=lambda position: -blocks[position]):
            hand = loads.index(min(loads))
            shares[hand].append(position)
            loads[hand] += blocks[position]
        # In the queue's order: a later sample may have no room until an earlier one is taken.
        return list(map(sorted, shares))

    def own_positions(self, step: int) -> list[int]:
        """This process's share of the step's batch."""
        return self.deal(self.schedule.positions(step), self.launch.size)[self.launch.rank]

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
            "position_weights": "decay" if self.loss_decay else "dpace",
            "loss_decay": self.loss_decay,
            "mask_token_id": drafter.mask_token_id,
            "chunk_slots": config.chunk_slots or recipe.chunk_slots,
        }
        if self.target_devices[0].type == self.drafter_devices[0].type:  # or each has its own
            chosen["dtype"] = str(self.drafter_dtype).removeprefix("torch.")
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
    data: Source,
    target: TargetInfo,
    launch: Launch | None = None,
    first_step: int = 0,
    scratch: Path | None = None,
    continued: DrafterConfig | None = None,
) -> Plan:
    """`continued` is the shape of the drafter that a warm start began with."""
    launch = launch or Launch()
    continued = continued and continued_shape(continued, config, target)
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
        if not first_step:
            raise InputError(problem)
        _log.warning("The run's %s.", problem)

    target.check_kernels(target_devices, config.allow_slow_kernels)
    max_length = target.longest_sample(config.max_length or recipe.max_length)
    samples, counts = _tokenize(data, target, max_length, scratch)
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
    share = math.ceil(batch_size / threads)
    chunk_slots = config.chunk_slots or recipe.chunk_slots
    shapes = Shapes.up_to(
        tokens=max(longest_sample, min(share * longest_sample, chunk_slots)),
        blocks=min(share * min(anchors, longest_sample), max(chunk_slots // drafter.block_size, 1)),
        block_size=drafter.block_size,
        fixed=compile_layers or on_gpu,
    )
    return Plan(
        config=config,
        target=target,
        drafter=drafter,
        samples=samples,
        counts=counts,
        max_length=max_length,
        longest_sample=longest_sample,
        schedule=schedule,
        steps=range(first_step, schedule.steps),
        launch=launch,
        target_devices=target_devices,
        drafter_devices=drafter_devices,
        target_dtype=resolve_dtype(config.dtype, target_devices[0]),
        drafter_dtype=drafter_dtype,
        compile_layers=compile_layers,
        shapes=shapes,
        target_tokens=min(target_tokens, queue_bytes // bytes_per_token // passes),
        anchors=anchors,
        learning_rate=config.learning_rate or recipe.learning_rate,
        loss_decay=_loss_decay(config, recipe, drafter.block_size),
        bytes_per_token=bytes_per_token,
        queue_bytes=queue_bytes,
    )


def _loss_decay(config: TrainConfig, recipe: _Recipe, block_size: int) -> float | None:
    if config.loss_decay or (config.position_weights or recipe.position_weights) == "dpace":
        return config.loss_decay
    return default_decay(block_size)


def default_decay(block_size: int) -> float:
    """A line through the paper's choices: 4 at block size 8, and 7 at 16."""
    return 1 + 3 * block_size / 8


def _tokenize(
    data: Source, target: TargetInfo, max_length: int, scratch: Path | None
) -> tuple[SampleStore, Counts]:
    counts = Counts(data.skip_malformed)
    placed = tokenize(data.read(counts, need_answers=True), target.chat, max_length, counts)
    samples = SampleStore((sample for _, sample in placed), target.config.vocab_size, scratch)
    _log.info("Data: %s", counts.summary())
    for line in counts.reasons():
        _log.warning("  %s", line)
    return samples, counts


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


def drafter_config(
    config: TrainConfig, recipe: _Recipe, target: TargetInfo, samples: SampleStore
) -> DrafterConfig:
    """Only listed values come from the target: its partial or scaled RoPE must not."""
    source, depth = target.config, target.config.num_hidden_layers
    taps = tuple(config.taps or spread_taps(depth, recipe.taps))
    if not all(0 <= tap < depth - 1 for tap in taps):
        raise InputError(
            f"--taps must be from 0 to {depth - 2}: the target has {depth} layers, and the last "
            "one's output is not available before its norm"
        )
    layers = config.layers or min(recipe.layers, max(depth // 4, 1))
    sliding = layers - 1 if config.sliding_window else 0
    block_size = config.block_size or recipe.block_size
    if sliding and config.sliding_window < block_size:
        raise InputError(f"--sliding-window must be 0, or at least the block size, {block_size}")
    heads, key_heads, head_dim = attention_shape(source)
    width = getattr(source, "intermediate_size", None)
    rope = getattr(source, "rope_parameters", None) or {}
    return DrafterConfig(
        hidden_size=source.hidden_size,
        vocab_size=source.vocab_size,
        intermediate_size=width if isinstance(width, int) else 3 * source.hidden_size,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        head_dim=head_dim,
        layer_types=(SLIDING,) * sliding + (FULL,) * (layers - sliding),
        sliding_window=config.sliding_window if sliding else None,
        block_size=block_size,
        mask_token_id=_mask_token(config.mask_token_id, target, samples),
        target_layer_ids=taps,
        num_target_layers=depth,
        rope_theta=float(rope.get("rope_theta", 1e6)),
        max_position_embeddings=getattr(source, "max_position_embeddings", None) or 32768,
    )


def spread_taps(depth: int, count: int) -> list[int]:
    """Evenly from layer 1 to the third from last, as z-lab does; fewer in a shallow target."""
    if depth < 5:
        return list(range(max(depth - 1, 1)))[-count:]
    return sorted({round(1 + index * (depth - 4) / (count - 1)) for index in range(count)})


def attention_shape(source: Any) -> tuple[int, int, int]:
    """Query heads, key heads and head size: the target's, if that size suits flex_attention."""
    heads = getattr(source, "num_attention_heads", None)
    head_dim = heads and (getattr(source, "head_dim", None) or source.hidden_size // heads)
    if heads and head_dim in (16, 32, 64, 128):
        return heads, getattr(source, "num_key_value_heads", None) or heads, head_dim
    head_dim = 128 if source.hidden_size >= 512 else 16
    heads = 2 ** (max(source.hidden_size // head_dim, 1).bit_length() - 1)
    return heads, max(heads // 4, 1), head_dim


def _mask_token(chosen: int | None, target: TargetInfo, samples: SampleStore) -> int:
    """An existing embedding row that text never uses."""
    tokenizer, rows = target.tokenizer, target.config.vocab_size
    if chosen is not None:
        if chosen >= rows:
            raise InputError(f"--mask-token-id must be below the target's vocabulary size, {rows}")
        return chosen
    used = samples.used_tokens
    roles = {tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id}
    special = [token for token, added in tokenizer.added_tokens_decoder.items() if added.special]
    for token in (tokenizer.mask_token_id, len(tokenizer), *sorted(special, reverse=True)):
        if token is not None and token < rows and not used[token] and token not in roles:
            return int(token)
    token = int(np.flatnonzero(used == used.min())[-1])
    _log.warning(
        "The target has no spare token, so ordinary token %d fills the masked slots. If text may "
        "contain it, choose another with --mask-token-id.",
        token,
    )
    return token
