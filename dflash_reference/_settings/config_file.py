"""Settings from a TOML file, with a key for each flag of `train`."""

import dataclasses
import difflib
import glob
import os
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._base.errors import InputError, one_line, writing
from .._base.files import atomic_file
from .fields import Paths, as_paths, plain
from .training import TrainConfig

FORMAT_VERSION = 1
_MAX_BYTES = 2**20
# Each start must ask for these itself.
_NOT_STORED = ("resume", "accept_changes", "trust_remote_code", "dry_run")
_ONE_PATH = ("out", "init", "hidden_states", "cache_dir")

# For each annotation: what to call it, the types that TOML may give, and whether it is a list.
# None allows both.
_KINDS: dict[object, tuple[str, set[type], bool | None]] = {
    int | None: ("a whole number", {int}, False),
    float | None: ("a number", {int, float}, False),
    bool | None: ("true or false", {bool}, False),
    Sequence[int] | None: ("a list of whole numbers", {int}, True),
    Sequence[float] | None: ("a list of numbers", {int, float}, True),
    Sequence[str] | None: ("a list of strings", {str}, True),
    Paths | None: ("a string or a list of strings", {str}, None),
}
_TEXT: tuple[str, set[type], bool] = ("a string", {str}, False)


def read_config_file(path: str | Path) -> dict[str, Any]:
    """Read and type-check settings. Keys may have either case, and dashes or underscores."""
    fields: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(TrainConfig)}
    fields["format_version"] = int
    document, settings = _parse(path), {}
    names = {key: key.lower().replace("-", "_") for key in document}
    version = next((document[key] for key in names if names[key] == "format_version"), None)
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(f"{path} has format version {version}, which needs a newer release")
    for key, value in document.items():
        name = names[key]
        if name not in fields:
            close = difflib.get_close_matches(name, fields, n=1)
            hint = f"did you mean {close[0]}?" if close else "train --help lists them"
            raise InputError(f"{path}: {key!r} is not a setting; {hint}")
        if name in settings:
            raise InputError(f"{path}: {name} is set twice")
        kind, types, is_list = _KINDS.get(fields[name] | None, _TEXT)
        items = value if isinstance(value, list) else [value]
        if is_list not in (None, isinstance(value, list)) or not set(map(type, items)) <= types:
            raise InputError(f"{path}: {key} must be {kind}, not {value!r}")
        settings[name] = value
    settings.pop("format_version", None)
    return settings


def stored_settings(config: TrainConfig) -> dict[str, Any]:
    """Return the settings that a run's config file keeps, with absolute paths."""
    settings = {}
    for field in dataclasses.fields(config):
        annotation: Any = field.type
        if (value := getattr(config, field.name)) is None or field.name in _NOT_STORED:
            continue
        if annotation | None == Paths | None or field.name in _ONE_PATH:
            paths = list(map(_absolute, as_paths(value)))
            value = paths if len(paths) > 1 else paths[0]
        settings[field.name] = plain(value)
    return settings


def write_config_file(path: Path, config: TrainConfig) -> None:
    import tomli_w

    text = tomli_w.dumps({"format_version": FORMAT_VERSION, **stored_settings(config)})
    with writing(str(path)), atomic_file(path) as file:
        file.write(text.encode(errors="replace"))  # a path need not be UTF-8


def _absolute(name: str) -> str:
    """Make a path or a glob absolute. A hub name stays as it is."""
    path = os.path.expanduser(name)
    is_local = os.path.exists(path) or glob.glob(path, recursive=True)
    return os.path.abspath(path) if is_local else name


def _parse(path: str | Path) -> dict[str, Any]:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            content = file.read(_MAX_BYTES + 1)
        if len(content) <= _MAX_BYTES:
            return tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read --config {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"--config {path} is not UTF-8: save it in that encoding") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"--config {path} is not valid TOML: {one_line(error)}") from None
    raise InputError(f"--config {path} is over 1 MiB, so it is not a file of settings")
