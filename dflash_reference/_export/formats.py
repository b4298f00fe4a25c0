"""Each format's `config.json` and tensor names. Every key is written out: none is the target's."""

from collections.abc import Sequence
from typing import Any

import torch

from .._errors import InputError
from .._model.config import FULL, SLIDING, DrafterConfig
from .parsing import ARCHITECTURE

FORMAT_VERSION = 1

TRANSFORMERS_NAMES = {
    "fc.weight": "encoder.fc.weight",
    "hidden_norm.weight": "encoder.output_norm_enc.weight",
}

_USE_FULL_LAYERS = (
    "Train with --sliding-window 0 and without --init, or keep --format dflash, which vLLM and "
    "SGLang read"
)


def dflash_config(
    config: DrafterConfig, dtype: torch.dtype, target: str, thinking: bool | None
) -> dict[str, Any]:
    return {
        "architectures": [ARCHITECTURE],
        **_qwen3(config, dtype),
        **({} if config.is_causal is None else {"is_causal": config.is_causal}),
        "num_target_layers": config.num_target_layers,
        "block_size": config.block_size,  # older readers look only here
        "dflash_config": _blocks(config),
        "dflash_reference": {
            "format_version": FORMAT_VERSION,
            "target": target,
            "thinking": thinking,
        },
    }


def speculators_config(
    config: DrafterConfig, dtype: torch.dtype, target: str, architectures: Sequence[str]
) -> dict[str, Any]:
    # speculators applies the format's one flag to sliding layers, and vLLM applies it to all.
    is_causal = any(config.causal_layers)
    if is_causal and FULL in config.layer_types:
        reason = (
            "speculators never makes a full layer causal"
            if config.is_causal
            else "it has one causal flag, so vLLM would make the full layers causal too"
        )
        raise inexpressible("speculators", reason, _USE_FULL_LAYERS)
    return {
        "architectures": [ARCHITECTURE],
        "speculators_model_type": "dflash",
        "speculators_version": "0.9.0",
        "dtype": _name_of(dtype),
        "transformer_layer_config": _qwen3(config, dtype),
        "draft_vocab_size": config.vocab_size,
        "block_size": config.block_size,
        "mask_token_id": config.mask_token_id,
        # These count the embedding as 0.
        "aux_hidden_state_layer_ids": [tap + 1 for tap in config.target_layer_ids],
        "sliding_window_non_causal": not is_causal,
        "sample_from_anchor": False,
        "tie_word_embeddings": False,
        "speculators_config": {
            "algorithm": "dflash",
            "default_proposal_method": "greedy",
            "proposal_methods": [
                {"proposal_type": "greedy", "speculative_tokens": config.block_size - 1}
            ],
            "verifier": {"name_or_path": target, "architectures": list(architectures)},
        },
    }


def transformers_config(config: DrafterConfig, dtype: torch.dtype) -> dict[str, Any]:
    if any(config.causal_layers):
        reason = "its layers are never causal within a block, and this drafter has some that are"
        raise inexpressible("transformers", reason, _USE_FULL_LAYERS)
    window = config.used_window
    return {
        "architectures": ["MuseGlimmerAssistantModel"],
        "model_type": "muse_glimmer_assistant",
        **_layers(config, dtype),
        # A bidirectional window does not count the slot itself there. It cannot be null.
        "sliding_window": window - 1 if window else config.max_position_embeddings,
        **_blocks(config),
        # The defaults are tokens of the model that this class was made for.
        **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"]),
    }


def inexpressible(format: str, reason: str, remedy: str) -> InputError:
    return InputError(f"--format {format} cannot express this drafter: {reason}. {remedy}")


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _blocks(config: DrafterConfig) -> dict[str, Any]:
    return {
        "mask_token_id": config.mask_token_id,
        "target_layer_ids": config.target_layer_ids,
        "block_size": config.block_size,
    }


def _layers(config: DrafterConfig, dtype: torch.dtype) -> dict[str, Any]:
    return {
        "dtype": _name_of(dtype),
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


def _qwen3(config: DrafterConfig, dtype: torch.dtype) -> dict[str, Any]:
    return {
        "model_type": "qwen3",
        **_layers(config, dtype),
        # RoPE once more, for readers on transformers 4.
        "rope_theta": config.rope_theta,
        **({"rope_scaling": dict(config.rope_scaling)} if config.rope_scaling else {}),
        "sliding_window": config.sliding_window,
        "use_sliding_window": SLIDING in config.layer_types,
        "attention_bias": False,
        "tie_word_embeddings": False,
    }
