"""Rotary position embeddings (RoPE), plain or scaled, as transformers defines them.

Frequencies are worked out in each call, on the positions' device and from Python's numbers. A
buffer would be left on the meta device or cast to bfloat16, and a copy from the host cannot be
captured in a CUDA graph.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .config import ORIGINAL_LENGTH, DrafterConfig

Rotation = tuple[Tensor, Tensor]  # cosines and sines, each [rows, head_dim / 2]


def rotation_at(positions: Tensor, config: DrafterConfig) -> Rotation:
    head_dim, theta = config.head_dim, config.rope_theta
    pairs = torch.arange(head_dim // 2, device=positions.device, dtype=torch.float32)
    frequencies, amplitude = 1.0 / theta ** (2 * pairs / head_dim), 1.0
    if values := dict(config.rope_scaling):
        # Each type slows a frequency by all of `factor`, by none of it, or by a share in between.
        share: Tensor | float = 1.0
        if values["rope_type"] == "llama3":
            share = _llama3_share(frequencies, values)
        elif values["rope_type"] == "yarn":
            share, amplitude = _yarn_share(pairs, head_dim, theta, values), _yarn_amplitude(values)
        frequencies = frequencies * (1 - share) + frequencies / values["factor"] * share
    angles = positions[:, None].float() * frequencies
    if amplitude == 1:
        return angles.cos(), angles.sin()
    return angles.cos() * amplitude, angles.sin() * amplitude


def _llama3_share(frequencies: Tensor, values: Mapping[str, Any]) -> Tensor:
    turns = frequencies * (values[ORIGINAL_LENGTH] / math.tau)
    few, many = values["low_freq_factor"], values["high_freq_factor"]
    share: Tensor = (many - turns) / (many - few)
    return share.clamp(0, 1)


def _yarn_share(pairs: Tensor, head_dim: int, theta: float, values: Mapping[str, Any]) -> Tensor:
    def pair_that_makes(turns: float) -> float:
        return math.log(values[ORIGINAL_LENGTH] / (turns * math.tau), theta) * head_dim / 2

    first = pair_that_makes(values.get("beta_fast") or 32)
    last = pair_that_makes(values.get("beta_slow") or 1)
    if values.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    return ((pairs - first) / (last - first or 1e-3)).clamp(0, 1)


def _yarn_amplitude(values: Mapping[str, Any]) -> float:
    if "attention_factor" in values:
        return float(values["attention_factor"])
    growth = math.log(max(values["factor"], 1)) / 10
    if values.get("mscale") and values.get("mscale_all_dim"):
        return float((1 + growth * values["mscale"]) / (1 + growth * values["mscale_all_dim"]))
    return 1 + growth
