"""Settings from the command line: a flag for each field of `TrainConfig`, over a config file."""

import argparse
import dataclasses
import logging
from collections.abc import Callable, Collection, Sequence
from typing import Any

from ._config import DTYPES, Paths, TrainConfig, flag, overruled_by
from ._config_file import read_config_file
from ._errors import InputError
from ._run.folder import RunFolder

_log = logging.getLogger(__name__)


def integers(text: str) -> list[int]:
    return list(map(int, text.split(",")))


class StorePaths(argparse.Action):
    """As with any flag, the last one counts. Here that would drop data in silence."""

    def __call__(self, _parser: object, namespace: Any, values: Any, _flag: object = None) -> None:
        if earlier := getattr(namespace, self.dest, None):
            _log.warning(
                "%s is given twice, so %s is not used. To use both, list them after one flag.",
                flag(self.dest),
                earlier,
            )
        setattr(namespace, self.dest, values[0] if len(values) == 1 else values)


_PARSING: dict[object, dict[str, Any]] = {
    int | None: {"type": int, "metavar": "N"},
    float | None: {"type": float, "metavar": "X"},
    bool | None: {"action": argparse.BooleanOptionalAction},
    Sequence[int] | None: {"type": integers, "metavar": "N,N"},
    Sequence[str] | None: {"type": lambda text: text.split(","), "metavar": "DEVICE,DEVICE"},
    Paths | None: {"action": StorePaths, "nargs": "+", "metavar": "PATH"},
}


def add_setting_flags(
    parser: argparse.ArgumentParser, names: Collection[str] | None = None
) -> None:
    """A flag that is not given is absent from the result."""
    for field in dataclasses.fields(TrainConfig):
        if names is not None and field.name not in names:
            continue
        annotation: Any = field.type
        options = dict(_PARSING.get(annotation | None, {}), help=field.metadata["about"])
        if "choices" in field.metadata:
            options["choices"] = field.metadata["choices"]
        if field.default is dataclasses.MISSING:
            options["help"] += " (required)"
        elif field.default is not None:
            options["help"] += f" (default: {field.default})"
        parser.add_argument(flag(field.name), default=argparse.SUPPRESS, **options)


def add_drafter_flags(add: Callable[..., object]) -> None:
    add("--drafter", required=True, help="a drafter's folder or hub name")
    add("--target", help="hub name or folder (default: the one that the drafter remembers)")


def add_device_flags(add: Callable[..., object]) -> None:
    add("--device", help="cpu or cuda:N (default: the first GPU, if there is one)")
    add("--dtype", choices=DTYPES, help="default: float32 on the CPU, bfloat16 on CUDA")


def config_from(file: str | None, flags: dict[str, Any]) -> TrainConfig:
    """`--resume --out FOLDER`, with no target or data, takes the settings that the folder keeps."""
    if file is None and flags.get("resume") and not flags.keys() >= {"target", "data"}:
        kept = RunFolder(flags["out"]).config if "out" in flags else None
        file = str(kept) if kept and kept.is_file() else None
    settings = {} if file is None else read_config_file(file)
    settings |= overruled_by(flags) | flags
    if missing := [flag(name) for name in ("target", "data", "out") if name not in settings]:
        raise InputError(f"the following arguments are required: {', '.join(missing)}")
    return TrainConfig(**settings)
