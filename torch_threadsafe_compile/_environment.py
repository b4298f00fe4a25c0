"""The environment variables: their names, and what their values mean."""

import os

SWITCH = "TORCH_THREADSAFE_COMPILE"
ALLOW_UNTESTED = f"{SWITCH}_ALLOW_UNTESTED"
SKIP = f"{SWITCH}_SKIP"

_ON, _OFF = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")


def is_on(variable: str) -> bool:
    value = os.environ.get(variable, "")
    word = value.strip().lower()
    if word not in _ON + _OFF:
        raise ValueError(f"{variable}={value!r} means neither on nor off. Set it to 1 or 0.")
    return word in _ON


def skipped() -> frozenset[str]:
    return frozenset(os.environ.get(SKIP, "").replace(",", " ").split())
