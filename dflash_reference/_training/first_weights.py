"""Untrained weights whose attention heads already look a few tokens back.

All masked slots start from one embedding, so until a head has learned to find the anchor and the
rows before it, the drafter can only guess common tokens. That takes much of a short run. Under
RoPE, a constant key and the same constant rotated back by d positions meet best at distance d. The
projections have no bias, so the constant is read off a direction that all their inputs share.
"""

import itertools
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from .._data.token_store import Sample
from .._drafters.architectures import initial_weights
from .._drafters.config import DrafterConfig
from .._target.model import Target

_DISTANCES = (1, 2, 3, 1, 2, 4, 1, 3, 5)  # head by head, and then again
_MIN_FREQ = 0.1  # radians a position: slower pairs barely tell neighbours apart
_CONSTANT = 3.0  # the random part of a projection's output is about 0.5
_SHARPNESS = 2.0
_OUTPUT_SCALE = 0.3  # at 1, the target's head gives huge logits, and a first loss near 80
_SAMPLES = 3
_RIDGE = 0.3


def first_weights(
    config: DrafterConfig, seed: int, target: Target, samples: Iterable[Sample]
) -> dict[str, Tensor]:
    """Build those weights. The first few samples are enough to find the shared direction."""
    weights = initial_weights(config, seed)
    documents = [torch.tensor(sample.ids).long() for sample in itertools.islice(samples, _SAMPLES)]
    taps = torch.cat([target.hidden_states(ids, config.target_layer_ids)[0] for ids in documents])
    tokens = F.pad(torch.cat(documents), (0, len(taps) // 10 + 1), value=config.mask_token_id)
    embedded = target.embed_and_head.embedding[tokens].cpu().float()
    inputs = torch.cat([taps.cpu().float() @ weights["fc.weight"].T, embedded])
    shared = _direction_of_ones(F.rms_norm(inputs, [config.hidden_size], eps=config.rms_norm_eps))

    heads = range(config.num_attention_heads)
    query = _rotated_back([_DISTANCES[head % len(_DISTANCES)] for head in heads], config)
    key = _rotated_back([0] * config.num_key_value_heads, config)
    for layer in range(len(config.layer_types)):
        for kind, constant in (("q", query), ("k", key)):
            weights[f"layers.{layer}.self_attn.{kind}_proj.weight"] += constant.outer(shared)
            weights[f"layers.{layer}.self_attn.{kind}_norm.weight"] *= _SHARPNESS
    weights["norm.weight"] *= _OUTPUT_SCALE
    return weights


def _direction_of_ones(rows: Tensor) -> Tensor:
    """A short vector whose product with each row is close to 1."""
    moments = rows.T @ rows / len(rows) + _RIDGE * torch.eye(rows.shape[1])
    direction: Tensor = torch.linalg.solve(moments, rows.mean(0))
    return direction


def _rotated_back(distances: list[int], config: DrafterConfig) -> Tensor:
    """Rotate a constant back by each head's distance, and join them: [heads * head_dim]."""
    inv_freq = config.rope_theta ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
    angles = -torch.tensor(distances)[:, None] * inv_freq
    heads = torch.cat([angles.cos(), angles.sin()], 1) * (inv_freq > _MIN_FREQ).repeat(2)
    return _CONSTANT * F.rms_norm(heads, [config.head_dim]).flatten()
