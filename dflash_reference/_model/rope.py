"""Rotary positions, plain or scaled, as transformers defines them.

Frequencies are worked out in each call, on the positions' device and from Python's numbers. A
buffer would be left on the meta device or cast to bfloat16, and a copy from the host cannot be
captured in a CUDA graph.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

Rotation = tuple[Tensor, Tensor]  # cosines and sines, each [rows, head_dim / 2]
Scaling = tuple[tuple[str, Any], ...]  # the sorted items of `rope_scaling`; none for plain RoPE

_ORIGINAL_LENGTH = "original_max_position_embeddings"
# Required and optional keys. The types that are left out depend on the length of the sequence.
_KEYS: dict[str, tuple[set[str], set[str]]] = {
    "linear": ({"factor"}, set()),
    "llama3": ({"factor", _ORIGINAL_LENGTH, "low_freq_factor", "high_freq_factor"}, set()),
    "yarn": (
        {"factor", _ORIGINAL_LENGTH},
        {"attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"},
    ),
}


def check_scaling(scaling: Scaling) -> None:
    if not scaling:
        return
    values = dict(scaling)
    kind = values.pop("rope_type", None)
    if kind not in _KEYS:
        raise ValueError(f"rope_type {kind!r} is not supported, only {', '.join(_KEYS)} or default")
    required, optional = _KEYS[kind]
    if missing := required - values.keys():
        raise ValueError(f"{kind} RoPE needs {min(missing)}")
    for name, value in values.items():
        if name not in required | optional:
            raise ValueError(f"{name} is not supported in {kind} RoPE")
        is_number = isinstance(value, int | float) and 0 <= value < math.inf
        if not is_number or (name in required and value == 0):
            raise ValueError(f"{name} cannot be {value!r}")
    if kind == "llama3" and values["low_freq_factor"] >= values["high_freq_factor"]:
        raise ValueError("low_freq_factor must be below high_freq_factor")


def rotation_of(positions: Tensor, head_dim: int, theta: float, scaling: Scaling) -> Rotation:
    pairs = torch.arange(head_dim // 2, device=positions.device, dtype=torch.float32)
    frequencies, amplitude = 1.0 / theta ** (2 * pairs / head_dim), 1.0
    if scaling:
        # Each type slows a frequency by all of `factor`, by none of it, or by a share in between.
        values = dict(scaling)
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
    turns = frequencies * (values[_ORIGINAL_LENGTH] / math.tau)
    few, many = values["low_freq_factor"], values["high_freq_factor"]
    share: Tensor = (many - turns) / (many - few)
    return share.clamp(0, 1)


def _yarn_share(pairs: Tensor, head_dim: int, theta: float, values: Mapping[str, Any]) -> Tensor:
    def pair_that_makes(turns: float) -> float:
        return math.log(values[_ORIGINAL_LENGTH] / (turns * math.tau), theta) * head_dim / 2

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
