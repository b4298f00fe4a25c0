"""Fingerprints of a target, which tell whether a run resumes with the same one."""

import hashlib
import json

from .info import TargetInfo
from .model import Target
from .weights import bit_sums

_IGNORED_KEYS = {"transformers_version", "_commit_hash", "_name_or_path", "dtype", "torch_dtype"}


def fingerprint_files(info: TargetInfo) -> dict[str, str]:
    """Hash the config, the vocabulary and the chat template. Not the name: a target may move."""
    config = {key: value for key, value in info.stored_config.items() if key not in _IGNORED_KEYS}
    beside = {}  # stored runs hold the digest of its base's bare config, so this has its own key
    if (adapter := info.adapter) and adapter.base == adapter.name:
        beside["target_adapter"] = _digest(adapter.scaling)
    elif adapter:
        config["adapter"] = adapter.scaling
    return beside | {
        "target_config": _digest(config),
        "target_tokenizer": _digest(info.tokenizer.get_vocab()),
        "target_chat_template": _digest(info.tokenizer.chat_template),
    }


def fingerprint_weights(target: Target) -> dict[str, str]:
    """Hash exact sums of the weights' bits in bfloat16, which no device or dtype changes."""
    sums = getattr(target.model, "unmerged_bit_sums", None) or bit_sums(target.model)
    return {"target_weights": _digest(sums)}


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]
