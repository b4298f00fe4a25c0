"""What `train --dry-run` predicts of a plan: its steps, memory and disk."""

import collections
import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from .._base.devices import GIB
from .._settings.training import KEEP_CHECKPOINTS
from .._target.placement import weight_bytes
from .memory import DrafterMemory, pass_bytes
from .plan import Plan
from .state_cache import state_bytes

# What a process holds before any weight, once the compiler and its libraries are loaded.
_PROCESS_BYTES = {"cpu": int(0.35 * GIB), "cuda": int(1.55 * GIB)}
_METRICS_BYTES = 900  # for each step, with TensorBoard's
_HOST = torch.device("cpu")


class Estimate(NamedTuple):
    steps: int
    tokens: int
    memory: dict[torch.device, dict[str, int]]  # bytes by purpose; the CPU stands for the host
    disk: dict[str, int]

    def __str__(self) -> str:
        places = {"Host" if each == _HOST else str(each): self.memory[each] for each in self.memory}
        lines = [f"Steps: {self.steps:,}, over about {self.tokens:,} tokens"]
        for place, parts in (places | {"Disk": self.disk}).items():
            listed = ", ".join(f"{name} {_gib(size)}" for name, size in parts.items() if size)
            lines.append(f"{place}: {_gib(sum(parts.values()))} GiB ({listed})")
        if len(self.memory) > 1:
            lines.append(
                "A GPU's figure is its peak of tensors: leave a tenth and 1 GiB more free."
            )
        return "\n".join(lines)


def _gib(size: int) -> str:
    return f"{size / GIB:,.1f}" if size >= GIB else f"{size / GIB:.2g}"


def estimate(plan: Plan) -> Estimate:
    config, samples = plan.config, plan.samples
    drafter = DrafterMemory(
        config, plan.drafter, plan.buckets, plan.drafter_dtype, plan.drafter_devices
    )
    memory: dict[torch.device, collections.Counter[str]] = collections.defaultdict(
        collections.Counter
    )
    _add_target(plan, memory)
    matrix = plan.drafter.vocab_size * plan.drafter.hidden_size
    for device in dict.fromkeys(plan.drafter_devices):
        memory[device]["drafter"] += drafter.on(device) + 2 * matrix * (plan.fp8 != "off")
        if device != plan.target_devices[0] or plan.target.quantization:
            is_tied = getattr(plan.target.config, "tie_word_embeddings", False)
            memory[device]["embedding and head"] += (
                (2 - is_tied) * matrix * plan.drafter_dtype.itemsize
            )

    host, checkpoint = memory.pop(_HOST, collections.Counter()), drafter.state_bytes
    all_states = sum(samples.lengths) * plan.bytes_per_token
    host["process"] = _PROCESS_BYTES["cuda" if memory else "cpu"]
    host["queue"] = min(plan.queue_bytes, all_states * plan.schedule.length // len(samples))
    if plan.schedule.has_repeats:
        host["kept hidden states"] = min(int(config.keep_gib * GIB), all_states)
    host["checkpoint"] = checkpoint * bool(plan.steps)

    every = 1 if config.save_every is None else config.save_every or plan.schedule.steps or 1
    saves = math.ceil(len(plan.steps) / every)
    kept = min((config.keep_checkpoints or KEEP_CHECKPOINTS) + 1, saves)  # one more while saving
    are_cached = not config.has_stored_states and samples.nbytes < config.token_cache_gib * GIB
    keeps_best = bool(config.validation_data or config.validation_split)
    disk = {
        "checkpoints, at most": kept * checkpoint,
        "drafter": (1 + keeps_best) * drafter.parameters * plan.drafter_dtype.itemsize,
        "tokens": 5 * sum(samples.lengths),
        "logs": _METRICS_BYTES * plan.schedule.steps,
        "cached tokens": samples.nbytes * are_cached,
        "cached hidden states, at most": min(int(config.cache_gib * GIB), state_bytes(plan)),
    }
    positions = plan.schedule.length - min(plan.steps.start * plan.batch_size, plan.schedule.length)
    tokens = positions * sum(samples.lengths) // len(samples)
    if mix := plan.schedule.mix:
        draws = zip(mix.draws(positions), samples.origins.datasets, strict=True)
        tokens = sum(count * each.tokens // each.samples for count, each in draws)
    return Estimate(len(plan.steps), tokens, {**memory, _HOST: host}, disk)


def _add_target(plan: Plan, memory: Mapping[torch.device, collections.Counter[str]]) -> None:
    if plan.config.hidden_states:  # only the embedding and the head are loaded
        matrices = 2 - getattr(plan.target.config, "tie_word_embeddings", False)
        matrix = plan.drafter.vocab_size * plan.drafter.hidden_size * plan.drafter_dtype.itemsize
        memory[_HOST]["target's weights"] += matrices * matrix
        return
    size = weight_bytes(plan.target, plan.target_dtype)
    states = len(plan.drafter.target_layer_ids) + (plan.config.labels == "target")
    activations = pass_bytes(
        plan.target, plan.longest_pass, states, plan.target_dtype, plan.target_graphs
    )
    for device, placement in plan.placements.items():
        budgets = placement.budgets or {device: size}
        on_devices = min(size, room := sum(budgets.values()))
        for each, budget in budgets.items():
            memory[each]["target's weights"] += on_devices * budget // room
            memory[each]["target's passes"] += activations * plan.target_devices.count(device)
        memory[_HOST]["target's weights"] += size - on_devices
