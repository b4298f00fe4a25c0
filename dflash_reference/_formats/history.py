"""How a drafter was trained, and what it scored. It travels with the weights, and has no path."""

import json
import logging
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .._base.errors import InputError, one_line
from .._data.files import format_of

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Score:
    """An acceptance length, with what it was measured on, and how."""

    data: str
    method: str
    prompts: int
    acceptance_length: float
    standard_error: float | None

    @classmethod
    def parse(cls, row: dict[str, Any]) -> "Score":
        error = None if row["standard_error"] is None else float(row["standard_error"])
        figures = int(row["prompts"]), float(row["acceptance_length"]), error
        return cls(str(row["data"]), str(row["method"]), *figures)


@dataclass(frozen=True)
class History:
    step: int | None = None  # None if the training is unknown
    samples: int | None = None  # in the training data
    is_warm_start: bool = False
    settings: dict[str, Any] = field(default_factory=dict)  # by field of `TrainConfig`
    scores: tuple[Score, ...] = ()

    @classmethod
    def parse(cls, table: dict[str, Any]) -> "History":
        step, samples = (
            None if table.get(key) is None else int(table[key]) for key in ("step", "samples")
        )
        settings, scores = dict(table.get("settings", {})), table.get("scores", ())
        is_warm_start = bool(table.get("is_warm_start"))
        return cls(step, samples, is_warm_start, settings, tuple(map(Score.parse, scores)))


def read_evaluation(path: str | Path, drafter: str | Path) -> tuple[Score, ...]:
    """Read the drafter's scores from what `eval --json` printed: the whole, and then each group."""
    try:
        first = json.loads(Path(os.path.expanduser(path)).read_bytes())
        scores = {each["drafter"]: _scores(each) for each in (first, *first["compared"])}
        own = [name for name in scores if _resolved(name) == _resolved(drafter)]
    except OSError as error:
        raise InputError(f"cannot read --evaluation {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"--evaluation {path} is not what eval --json prints ({one_line(error)})"
        ) from None
    if own:
        return scores[own[0]]
    if len(scores) > 1:
        names = ", ".join(scores)
        raise InputError(f"--evaluation {path} compares {names}: give one of those as --drafter")
    _log.warning("The card gets the figures of %s, as if that were %s.", first["drafter"], drafter)
    return scores[first["drafter"]]


def _scores(result: dict[str, Any]) -> tuple[Score, ...]:
    parts = [("all prompts", result), *result["groups"].items()]
    return tuple(Score.parse({**part, "data": _without_folders(name)}) for name, part in parts)


def _without_folders(group: str) -> str:
    """Cut a path to its last part. A category or a hub name keeps its slashes."""
    is_path = os.path.isabs(group) or group.startswith((".", "~")) or format_of(Path(group))
    return Path(group).name if is_path else group


def _resolved(drafter: str | Path) -> str:
    return os.path.realpath(os.path.expanduser(drafter))
