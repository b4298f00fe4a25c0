"""What an export format provides, and the config keys that several formats share.

The `export` command reads the formats for its flag, so none of them imports torch.
"""

import dataclasses
import json
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from .._base.errors import InputError
from .._drafters.config import SLIDING, DrafterConfig

if TYPE_CHECKING:
    from .._target.info import TargetInfo

_SHARED_FIELDS = {field.name for field in dataclasses.fields(DrafterConfig)}
EXAMPLE_PROMPT = "How many primes are below 100?"
USE_FULL_LAYERS = (
    "Train with --sliding-window 0 and without --init, or keep --format dflash, which vLLM and "
    "SGLang read"
)
NO_FLAG_HELPS = "No training flag changes that: keep --format dflash"


@dataclass(frozen=True)
class Export:
    """All that is written about a drafter, besides its weights."""

    config: DrafterConfig
    class_name: str
    dtype: str
    target: str
    thinking: bool | None
    target_classes: Sequence[str] = ()


class Snippet(NamedTuple):
    language: str
    code: str


@dataclass(frozen=True, kw_only=True)
class Format:
    name: str
    readers: str  # for --help
    config: Callable[[Export], dict[str, Any]]  # config.json; may raise `inexpressible`
    snippets: Callable[[Export], dict[str, Snippet]]  # how each reader serves it, for the card
    check_target: Callable[["TargetInfo"], None] = lambda _: None
    tensor_names: Mapping[str, str] = dataclasses.field(default_factory=dict)  # where not ours


def inexpressible(format: str, reason: str, remedy: str) -> InputError:
    return InputError(f"--format {format} cannot express this drafter: {reason}. {remedy}")


def shell(*words: str) -> Snippet:
    return Snippet("sh", shlex.join(words))


def vllm_snippet(export: Export) -> Snippet:
    drafts = export.config.block_size - 1
    speculation = {"method": "dflash", "model": ".", "num_speculative_tokens": drafts}
    return shell("vllm", "serve", export.target, "--speculative-config", json.dumps(speculation))


def blocks_keys(config: DrafterConfig) -> dict[str, Any]:
    return {
        "mask_token_id": config.mask_token_id,
        "target_layer_ids": config.target_layer_ids,
        "block_size": config.block_size,
        **{name: value for name, value in vars(config).items() if name not in _SHARED_FIELDS},
    }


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
        "attention_bias": False,
        "tie_word_embeddings": False,
    }
