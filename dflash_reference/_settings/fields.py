"""Declares settings as dataclass fields, and checks their values."""

import dataclasses
import math
import os
from collections.abc import Sequence
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from .._base.errors import InputError

DType = Literal["float32", "bfloat16"]
Paths = str | Path | Sequence[str | Path]


def setting(default: Any, about: str, **details: Any) -> Any:
    """Declare a field that is also a flag. A `Literal` annotation gives its choices.

    `details` are the limits `minimum`, `maximum`, `above` and `choices`; `shown`, the default as
    `--help` describes it; `metavar`; and `positional`.
    """
    return dataclasses.field(default=default, metadata={"about": about, **details})


def setting_of(owner: Any, name: str, default: Any = MISSING, **details: Any) -> Any:
    """Declare a field like one of `owner`, perhaps with another default."""
    field = owner.__dataclass_fields__[name]
    default = field.default if default is MISSING else default
    return setting(default, **{**field.metadata, **details})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Checks each setting against its limits. A subclass adds the checks between settings."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is not None and field.metadata and "positional" not in field.metadata:
                _check(field, value)


def choices_of(field: dataclasses.Field[Any]) -> Sequence[str]:
    kinds = field.type, *get_args(field.type)
    literals = [get_args(kind) for kind in kinds if get_origin(kind) is Literal]
    return literals[0] if literals else field.metadata.get("choices", ())


def _check(field: dataclasses.Field[Any], value: Any) -> None:
    name, limits, choices = flag(field.name), field.metadata, choices_of(field)
    if isinstance(value, str | list | tuple) and not any(item != "" for item in value):
        raise InputError(f"{name} is empty")
    if isinstance(value, float) and not math.isfinite(value):
        raise InputError(f"{name} must be a finite number, not {value}")
    if "minimum" in limits and value < limits["minimum"]:
        raise InputError(f"{name} must be at least {limits['minimum']}, not {value}")
    if "maximum" in limits and value > limits["maximum"]:
        raise InputError(f"{name} must be at most {limits['maximum']}, not {value}")
    if "above" in limits and value <= limits["above"]:
        raise InputError(f"{name} must be above {limits['above']}, not {value}")
    if choices and value not in choices:
        raise InputError(f"{name} must be {' or '.join(choices)}, not {value!r}")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_paths(paths: Paths) -> list[str]:
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    return [os.fspath(path) for path in listed]


def plain(value: Any) -> Any:
    """Convert a setting to JSON's types. Programs also pass ranges, tuples and NumPy's numbers."""
    if isinstance(value, Sequence) and not isinstance(value, str):
        return list(map(plain, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value
