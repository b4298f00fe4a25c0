"""Derives a command's flags, and its Python function's arguments, from its dataclasses."""

import argparse
import dataclasses
import functools
import inspect
import logging
from collections.abc import Callable, Sequence
from dataclasses import MISSING, dataclass
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast

from .._settings.fields import Paths, choices_of, flag, setting

_log = logging.getLogger(__name__)

Arguments = ParamSpec("Arguments")
Config = TypeVar("Config")
Result = TypeVar("Result")
Fields = Sequence[dataclasses.Field[Any]]


class Command(NamedTuple):
    name: str
    about: str
    fields: Fields
    run: Callable[..., int | None]


def command(name: str, about: str, fields: Fields = ()) -> Callable[..., Command]:
    """Make a command of a function that gets the given flags, and may return an exit status."""
    return functools.partial(Command, name, about, fields)


@dataclass(frozen=True)
class JsonFlag:
    json: bool = setting(False, "print JSON alone")


def flags_of(*owners: Any) -> list[dataclasses.Field[Any]]:
    """List the settings of dataclasses, the required ones first."""
    found = [field for owner in owners for field in dataclasses.fields(owner) if field.metadata]
    return sorted(found, key=lambda field: field.default is not MISSING)


def takes(
    config: Callable[Arguments, Config],
) -> Callable[[Callable[[Config], Result]], Callable[Arguments, Result]]:
    """Turn a function of a dataclass into one that takes its fields as arguments."""

    def decorate(function: Callable[[Config], Result]) -> Callable[Arguments, Result]:
        @functools.wraps(function)
        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            return function(config(*args, **kwargs))

        returns = inspect.signature(function).return_annotation
        vars(call)["__signature__"] = inspect.signature(config).replace(return_annotation=returns)
        return call

    return decorate


def integers(text: str) -> list[int]:
    return list(map(int, text.split(",")))


def numbers(text: str) -> list[float]:
    return list(map(float, text.split(",")))


class StorePaths(argparse.Action):
    """Stores paths, and warns if the flag comes twice: only the last counts, which drops data."""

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
    Sequence[float] | None: {"type": numbers, "metavar": "X,X"},
    Sequence[str] | None: {"type": lambda text: text.split(","), "metavar": "DEVICE,DEVICE"},
    Paths | None: {"action": StorePaths, "nargs": "+", "metavar": "PATH"},
}


def add_flags(parser: argparse.ArgumentParser, fields: Fields) -> None:
    """Add a flag for each field. One that is not given is absent from the result."""
    has_file = any(field.name == "config" for field in fields)  # which may hold the required ones
    for field in fields:
        details, annotation = field.metadata, cast(Any, field.type)
        if "positional" in details:
            parser.add_argument(field.name, help=details["about"])
            continue
        options = dict(_PARSING.get(annotation | None, {}), help=details["about"])
        options |= {"metavar": details["metavar"]} if "metavar" in details else {}
        options |= {"choices": choices} if (choices := choices_of(field)) else {}
        if field.default is MISSING:
            options |= {"help": f"{details['about']} (required)", "required": not has_file}
        elif (shown := details.get("shown", field.default)) is not None:
            shown = ("off", "on")[shown] if isinstance(shown, bool) else shown
            options["help"] += f" (default: {shown})"
        parser.add_argument(flag(field.name), default=argparse.SUPPRESS, **options)
