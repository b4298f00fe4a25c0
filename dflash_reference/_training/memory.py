"""Predicts the memory that the drafter's step and the target's passes take, from their shapes."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from .._drafters.architectures import build_drafter
from .._drafters.config import DrafterConfig
from .._drafters.cross_entropy import MOST_LOGITS
from .._settings.training import TrainConfig
from .._target.info import TargetInfo
from .muon import suits_muon
from .packing import ShapeBuckets


@dataclass(frozen=True)
class DrafterMemory:
    settings: TrainConfig
    drafter: DrafterConfig
    buckets: ShapeBuckets
    dtype: torch.dtype
    devices: Sequence[torch.device]  # one for each thread

    @functools.cached_property
    def parameters(self) -> int:
        return sum(weight.numel() for weight in build_drafter(self.drafter).parameters())

    @functools.cached_property
    def state_bytes(self) -> int:
        """The size of the fp32 weights and their moments, of which Muon has one and AdamW two."""
        weights, use_muon = (
            build_drafter(self.drafter).state_dict(),
            self.settings.optimizer == "muon",
        )
        hidden = sum(each.numel() for name, each in weights.items() if suits_muon(name, each))
        return 12 * self.parameters - 4 * hidden * use_muon

    def on(self, device: torch.device) -> int:
        """Predict the peak of the threads on a device, without the embedding and head."""
        replica = self.parameters * (self.dtype.itemsize + 4)  # with its fp32 gradients
        shard = self.state_bytes // len(self.devices)
        return self.devices.count(device) * (replica + shard + self._activations())

    def _activations(self) -> int:
        drafter, settings, size = self.drafter, self.settings, self.dtype.itemsize
        width, layers = drafter.hidden_size, len(drafter.layer_types)
        queries = drafter.num_attention_heads * drafter.head_dim
        keys_values = 2 * drafter.num_key_value_heads * drafter.head_dim
        rows, slots = (
            self.buckets.context_rows[0],
            self.buckets.chunk_blocks[0] * drafter.block_size,
        )
        inputs = len(drafter.target_layer_ids) + (settings.labels == "target")
        # Keys and values are kept before and after their norm, and have fp32 gradients.
        context = rows * ((inputs + 2) * width * size + layers * keys_values * (2 * size + 4))
        saved = 2 * width + 3 * queries + keys_values + 2 * drafter.intermediate_size
        layer = size * (slots * saved + (rows + slots) * keys_values)
        on_gpu = self.devices[0].type == "cuda"
        if not (on_gpu if settings.compile is None else settings.compile):  # nothing is recomputed
            layer += size * slots * (6 * width + 3 * queries + 2 * drafter.intermediate_size)
        if drafter.architecture == "dflash2":  # each convolution keeps its input
            layer += size * slots * 4 * width
        forward = layer * layers
        if settings.checkpointing:
            forward = layer + size * layers * slots * width
        logits = slots // drafter.block_size * drafter.draft_count * drafter.vocab_size
        forward += size * logits * (drafter.architecture == "dspark")  # it keeps their gradient
        logits //= math.ceil(logits / MOST_LOGITS[self.devices[0].type])  # in equal parts
        loss = size * (logits * (2 + (settings.labels == "target")) + 3 * slots * width)
        backward = size * slots * (3 * drafter.intermediate_size + 2 * width)  # of one layer
        return context + forward + max(loss, backward)


def pass_bytes(
    target: TargetInfo, tokens: int, states: int, dtype: torch.dtype, cuda_graphs: bool
) -> int:
    """Predict the peak of a forward pass that keeps `states` hidden states for each token."""
    config = target.config
    mlp = getattr(config, "intermediate_size", None)
    mlp = mlp if isinstance(mlp, int) else 4 * config.hidden_size
    width: int = config.hidden_size
    values = max((states + 3) * width + 2 * mlp, 3 * states * width)
    if cuda_graphs:  # their pool beside a new bucket's plain run, their output, and its copy
        values = 2 * (values + states * width)
    return tokens * dtype.itemsize * values
