"""The format of the speculators package, which vLLM also reads."""

from typing import TYPE_CHECKING, Any

from .._drafters.config import FULL
from .format import (
    NO_FLAG_HELPS,
    USE_FULL_LAYERS,
    Export,
    Format,
    inexpressible,
    qwen3_keys,
    vllm_snippet,
)

if TYPE_CHECKING:
    from .._target.info import TargetInfo


def _config(export: Export) -> dict[str, Any]:
    config, dtype = export.config, export.dtype
    # speculators applies the format's one flag to sliding layers, and vLLM applies it to all.
    is_causal = any(config.causal_layers)
    if is_causal and FULL in config.layer_types:
        reason = (
            "speculators never makes a full layer causal"
            if config.is_causal
            else "it has one causal flag, so vLLM would make the full layers causal too"
        )
        raise inexpressible("speculators", reason, USE_FULL_LAYERS)
    return {
        "architectures": [export.class_name],
        "speculators_model_type": "dflash",
        "speculators_version": "0.9.0",
        "dtype": dtype,
        "transformer_layer_config": qwen3_keys(config, dtype),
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
            "verifier": {
                "name_or_path": export.target,
                "architectures": list(export.target_classes),
            },
        },
    }


def _check_target(target: "TargetInfo") -> None:
    if target.skeleton().get_output_embeddings().bias is not None:
        reason = "it would leave out the bias of the target's head"
        raise inexpressible("speculators", reason, NO_FLAG_HELPS)


SPECULATORS_FORMAT = Format(
    name="speculators",
    readers="speculators and vLLM",
    config=_config,
    snippets=lambda export: {"vLLM": vllm_snippet(export)},
    check_target=_check_target,
)
