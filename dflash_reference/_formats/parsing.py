"""From a `config.json` in z-lab's format to our config. What we would misread is refused."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from .._drafters.architectures import ARCHITECTURES
from .._drafters.config import FULL, SLIDING, DrafterConfig, Scaling
from .._drafters.dflash import DFLASH

# Keys that z-lab's package, vLLM or SGLang obeys, with the value that our model stands for.
_FIXED: dict[str, Any] = {
    "hidden_act": "silu",
    "partial_rotary_factor": 1,
    "logit_scale": 1,
    "attention_value_scale": 1,
    "is_neox_style": True,
    "rope_is_neox_style": True,
    "use_aux_hidden_state": True,
}
# These add something to the model, unless they are false, 0 or empty.
_ADDITIONS = {
    *("mlp_bias", "attention_sink_bias", "add_swa_attention_sink_bias"),
    *("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"),  # DFlash 2
    *("has_own_lm_head", "projector_type", "quantization_config"),
    *("sample_from_anchor", "shift_label", "use_gemma_norm", "use_swa"),
}
# A key that readers obey in place of another, and so must repeat.
_REPEATS = {
    "draft_vocab_size": "vocab_size",
    "target_hidden_size": "hidden_size",
    "swa_window_size": "sliding_window",
}
# What readers take a missing key for. Any other field of a config must be stated.
_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(("sliding_window", "is_causal", "final_logit_softcapping")),
    **dict.fromkeys(("input_embedding_scale", "output_multiplier"), 1.0),
    **dict.fromkeys(("attention_bias", "enable_confidence_head"), False),
    "confidence_head_with_markov": False,
    "markov_head_type": "vanilla",
    "sample_from_anchor": True,
}
_CLASS_ALIASES = {"DSparkDraftModel": "dspark"}  # SpecForge's name
# DSpark's trainers note these. The tensors and the other keys say all that they do.
_DSPARK_NOTES = {"attention_mode", "confidence_head_alpha", "num_anchors"}
_NESTED = {
    *("block_size", "mask_token_id", "target_layer_ids", "num_target_layers", "attention_bias"),
    *("input_embedding_scale", "output_multiplier", "final_logit_softcapping"),
}
_UNDERSTOOD = {
    *("dflash_config", "dflash_reference", "max_window_layers", "num_hidden_layers"),
    *("architectures", "rope_parameters", "use_sliding_window"),
}
_HARMLESS = {
    *("_name_or_path", "attention_dropout", "auto_map", "bos_token_id", "dtype", "eos_token_id"),
    *("initializer_range", "mask_token", "model_type", "pad_token_id", "tie_word_embeddings"),
    *("torch_dtype", "transformers_version", "use_cache"),
}
_CHECKED = {*_FIXED, *_ADDITIONS, *_REPEATS}
# Far above any real model's. More would overflow a tensor's size, or use up memory before the
# weights can contradict it.
_LARGEST = {
    **dict.fromkeys(("num_hidden_layers", "num_target_layers", "block_size"), 2**12),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "head_dim"), 2**16),
    **dict.fromkeys(("conv_kernel_size", "selector_rank", "markov_rank"), 2**12),
    **dict.fromkeys(("hidden_size", "intermediate_size"), 2**24),
}
_LARGEST_NUMBER = 2**62


def parse_config(document: Mapping[str, Any]) -> DrafterConfig:
    """Build the config. A missing key raises KeyError, and an unsupported value ValueError."""
    if "speculators_config" in document or document.get("model_type") == "muse_glimmer_assistant":
        raise ValueError("it is in the format of speculators or transformers, not in z-lab's")
    nested = _without_nulls(document.get("dflash_config"))
    flat = {**_without_nulls(document), **nested}
    architecture = _architecture(flat)
    own = _keys_of(architecture)
    if architecture == "dspark":
        flat = _plain_dspark(flat)
        nested = {name: nested[name] for name in nested.keys() & flat.keys()}
    _refuse_other_models({name: flat[name] for name in flat if name not in own})
    # Each variant of DFlash brings keys of its own to this table.
    added = own - _keys_of("dflash")
    for name in sorted(nested.keys() - {*_NESTED, *_CHECKED, *added, "causal", "mask_token"}):
        raise _unsupported(f"dflash_config.{name}", nested[name])

    _refuse_huge({name: flat[name] for name in sorted(flat.keys() & (_UNDERSTOOD | own))})
    flat["target_layer_ids"] = tuple(flat["target_layer_ids"])
    flat["layer_types"] = _layer_types(flat)
    flat["rope_theta"], flat["rope_scaling"] = _rope(flat)
    flat = {**_DEFAULTS, **flat}
    flat["final_logit_softcapping"] = flat["final_logit_softcapping"] or None  # 0 turns it off
    values = {name: flat[name] for name in sorted(own)}
    config = ARCHITECTURES[architecture].config(architecture=architecture, **values)
    _check_sizes(config)
    # Only vLLM reads this spelling, so it cannot tell how the drafter was trained.
    if "causal" in nested and set(config.causal_layers) != {nested["causal"]}:
        raise ValueError("dflash_config.causal is not supported: say the same with is_causal")
    return config


def unknown_keys(document: Mapping[str, Any]) -> list[str]:
    given = _without_nulls(document)
    known = _keys_of(_architecture(given)) | _UNDERSTOOD | _HARMLESS | _CHECKED
    known |= {*_DSPARK_NOTES, "dspark_bonus_anchor"} if "markov_rank" in known else set()
    return sorted(given.keys() - known)


def _architecture(flat: Mapping[str, Any]) -> str:
    names = {each.class_name: name for name, each in ARCHITECTURES.items()} | _CLASS_ALIASES
    for class_name, name in names.items():
        if flat.get("architectures", [DFLASH.class_name]) == [class_name]:
            return name
    raise _unsupported("architectures", flat["architectures"])


def _plain_dspark(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the keys in which DSpark's trainers repeat themselves."""
    kept = {name: value for name, value in flat.items() if name not in _DSPARK_NOTES}
    if flat.get("confidence_head_alpha"):
        kept.setdefault("enable_confidence_head", True)
    repeats = {
        "projector_type": "dspark",
        "dspark_bonus_anchor": not flat.get("sample_from_anchor", True),
    }
    for name, value in repeats.items():
        if kept.pop(name, value) != value:
            raise _unsupported(name, flat[name])
    return kept


def _keys_of(architecture: str) -> set[str]:
    fields = dataclasses.fields(ARCHITECTURES[architecture].config)
    return {field.name for field in fields} - {"architecture"}


def _without_nulls(table: Mapping[str, Any] | None) -> dict[str, Any]:
    return {name: value for name, value in (table or {}).items() if value is not None}


def _unsupported(name: str, value: Any) -> ValueError:
    return ValueError(f"{name} = {json.dumps(value)} is not supported")


def _refuse_other_models(flat: Mapping[str, Any]) -> None:
    for name, value in flat.items():
        if (
            (name in _FIXED and value != _FIXED[name])
            or (name in _ADDITIONS and value)
            or (name in _REPEATS and value != flat.get(_REPEATS[name]))
        ):
            raise _unsupported(name, value)


def _refuse_huge(values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        largest = _LARGEST.get(name, _LARGEST_NUMBER)
        if isinstance(value, dict):
            _refuse_huge(value)
        elif isinstance(value, int | float) and not value <= largest:  # or is NaN
            raise ValueError(f"{name} cannot be {value}: the most is {largest:,}")


def _layer_types(flat: Mapping[str, Any]) -> tuple[str, ...]:
    depth, slides = flat["num_hidden_layers"], flat.get("use_sliding_window")
    if "layer_types" not in flat:
        # As Qwen3's config fills them in, with its default.
        full = flat.get("max_window_layers", 28) if slides else depth
        return tuple(FULL if layer < full else SLIDING for layer in range(depth))
    kinds = tuple(flat["layer_types"])
    if len(kinds) != depth:
        raise ValueError(f"layer_types has {len(kinds)} entries, but num_hidden_layers is {depth}")
    if SLIDING in kinds and not slides:
        raise ValueError("sliding layers need use_sliding_window, or readers drop their window")
    return kinds


def _rope(flat: Mapping[str, Any]) -> tuple[float, Scaling]:
    """Read theta and scaling, with transformers' precedence. Readers differ on a default theta."""
    values = _without_nulls(flat.get("rope_scaling") or flat.get("rope_parameters"))
    theta = values.pop("rope_theta") if "rope_theta" in values else flat["rope_theta"]
    if (factor := values.pop("partial_rotary_factor", 1)) != 1:
        raise _unsupported("partial_rotary_factor", factor)
    kind = values.setdefault("rope_type", values.pop("type", "default"))
    if kind == "default":
        for name in sorted(values.keys() - {"rope_type"}):
            raise _unsupported(name, values[name])
        return theta, ()
    if kind in ("llama3", "yarn"):
        values.setdefault("original_max_position_embeddings", flat["max_position_embeddings"])
    return theta, tuple(sorted(values.items()))


def _check_sizes(config: DrafterConfig) -> None:
    """Check the sizes that the tensors' shapes cannot contradict."""
    if config.block_size < 2:
        raise ValueError(f"block_size cannot be {config.block_size}")
    if not (config.layer_types and config.target_layer_ids):
        raise ValueError("it needs at least one layer, and one entry in target_layer_ids")
    taps = config.target_layer_ids
    # vLLM would take a repeated layer once.
    if len(set(taps)) < len(taps) or not all(type(tap) is int for tap in taps):
        raise ValueError(f"target_layer_ids must be distinct whole numbers, not {list(taps)}")
    if not config.num_key_value_heads or config.num_attention_heads % config.num_key_value_heads:
        raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
    for window in filter(None, config.windows):
        if not isinstance(window, int) or window < config.block_size:
            raise ValueError(f"sliding_window cannot be {window!r}: it must hold a whole block")
