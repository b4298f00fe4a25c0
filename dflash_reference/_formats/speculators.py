"""The format of the speculators package, which vLLM also reads."""

from typing import Any

from .._drafters.config import FULL
from .config_keys import own_keys, qwen3_keys
from .format import TRAIN_ANEW, Export, Format, inexpressible, vllm_snippet
from .support import VLLM


def _config(export: Export) -> dict[str, Any]:
    config, dtype, target = export.config, export.dtype, export.target_info
    assert target
    # speculators applies the format's one flag to sliding layers, and vLLM applies it to all.
    is_causal = any(config.causal_layers)
    if is_causal and FULL in config.layer_types:
        reason = (
            "speculators never makes a full layer causal"
            if config.is_causal
            else "it has one causal flag, so vLLM would make the full layers causal too"
        )
        raise inexpressible("speculators", reason, TRAIN_ANEW)
    if config.scales:
        raise inexpressible("speculators", f"it has no {min(config.scales)}", TRAIN_ANEW)
    if target.skeleton().get_output_embeddings().bias is not None:
        raise inexpressible("speculators", "it would leave out the bias of the target's head")
    classes = list(target.stored_config.get("architectures") or [])
    return {
        # SGLang translates this format under that name only.
        "architectures": [
            "DSparkDraftModel" if config.architecture == "dspark" else export.class_name
        ],
        "speculators_model_type": config.architecture,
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
        **own_keys(config),
        "tie_word_embeddings": False,
        "speculators_config": {
            "algorithm": config.architecture,
            "default_proposal_method": "greedy",
            "proposal_methods": [
                {"proposal_type": "greedy", "speculative_tokens": config.draft_count}
            ],
            "verifier": {"name_or_path": export.target, "architectures": classes},
        },
    }


SPECULATORS_FORMAT = Format(
    name="speculators",
    readers="speculators and vLLM",
    config=_config,
    snippets=lambda export: {VLLM: vllm_snippet(export)},
)
