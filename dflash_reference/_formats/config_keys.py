"""The keys of `config.json` that several formats share."""

import dataclasses
from typing import Any

from .._drafters.config import SLIDING, DrafterConfig

_SHARED_FIELDS = {field.name for field in dataclasses.fields(DrafterConfig)}


def blocks_keys(config: DrafterConfig) -> dict[str, Any]:
    return {
        "mask_token_id": config.mask_token_id,
        "target_layer_ids": config.target_layer_ids,
        "block_size": config.block_size,
        **config.scales,
        **own_keys(config),
    }


def own_keys(config: DrafterConfig) -> dict[str, Any]:
    """The keys that the architecture adds to DFlash's."""
    return {name: value for name, value in vars(config).items() if name not in _SHARED_FIELDS}


def layers_keys(config: DrafterConfig, dtype: str) -> dict[str, Any]:
    return {
        "dtype": dtype,
        "hidden_size": config.hidden_size,
        "vocab_size": config.vocab_size,
        "intermediate_size": config.intermediate_size,
        "hidden_act": "silu",
        "num_hidden_layers": len(config.layer_types),
        "layer_types": config.layer_types,
        "num_attention_heads": config.num_attention_heads,
        "num_key_value_heads": config.num_key_value_heads,
        "head_dim": config.head_dim,
        "rms_norm_eps": float(config.rms_norm_eps),
        "max_position_embeddings": config.max_position_embeddings,
        "rope_parameters": {
            "rope_type": "default",
            **dict(config.rope_scaling),
            "rope_theta": config.rope_theta,
        },
    }


def qwen3_keys(config: DrafterConfig, dtype: str) -> dict[str, Any]:
    return {
        "model_type": "qwen3",
        **layers_keys(config, dtype),
        # RoPE once more, for readers on transformers 4.
        "rope_theta": config.rope_theta,
        **({"rope_scaling": dict(config.rope_scaling)} if config.rope_scaling else {}),
        "sliding_window": config.sliding_window,
        "use_sliding_window": SLIDING in config.layer_types,
        "attention_bias": config.attention_bias,
        "tie_word_embeddings": False,
    }
