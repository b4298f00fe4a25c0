"""Compares stored settings and fingerprints with those of a run that resumes."""

from collections.abc import Callable, Mapping
from typing import Any

from .fields import flag

_LABELS = {
    "target_config": "the target's config",
    "target_adapter": "the target's adapter config",
    "target_tokenizer": "the target's tokenizer",
    "target_chat_template": "the target's chat template",
    "target_weights": "the target's weights",
    "data": "the data",
    "init": "the drafter of --init",
}
_OPTIONAL = {"target_adapter"}  # which stored runs may lack


def label(key: str) -> str:
    """What messages call a fingerprint or a setting."""
    return _LABELS.get(key) or flag(key)


def differences(
    stored: Mapping[str, Any], now: Mapping[str, Any], label: Callable[[str], str] = label
) -> list[str]:
    """Describe each value of `now` that differs. A missing key is a change, unless optional."""
    return [
        f"{label(key)} changed from {_shown(stored.get(key, 'unrecorded'))} to {_shown(value)}"
        for key, value in now.items()
        if (stored[key] != value if key in stored else key not in _OPTIONAL)
    ]


def _shown(value: object) -> object:
    if isinstance(value, dict):
        return ", ".join(f"{key} {item}" for key, item in value.items())
    return value
