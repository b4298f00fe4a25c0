"""Reads a run's checkpoints: to resume from one, or to use it as a drafter."""

import contextlib
import dataclasses
import json
import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .._base.errors import InputError, one_line
from .._base.migrations import migrate_checkpoint
from .._base.tensor_files import crc32_of
from .._drafters.architectures import ARCHITECTURES
from .._drafters.config import DrafterConfig
from .._settings.config_file import read_config_file
from .history import History, Score

_log = logging.getLogger(__name__)

FORMAT_VERSION = 2
RECORD_FILE, STATE_FILE = "checkpoint.json", "state.safetensors"
_WEIGHT = "weight/"
_NOT_LEARNED = ("save_every", "keep_checkpoints")


@dataclass(frozen=True)
class Record:
    """A checkpoint's metadata. It needs no data position, which follows from step and seed."""

    step: int
    elapsed_seconds: float
    settings: dict[str, Any]  # by field of `TrainConfig`
    inputs: dict[str, Any]  # a fingerprint of the data, and of each part of the target
    drafter: dict[str, Any]  # by field of `DrafterConfig`
    # Earlier releases did not store these.
    target: str | None = None
    dtype: str | None = None  # of the drafter's passes
    score: Score | None = None  # if this step was validated

    @property
    def shape(self) -> DrafterConfig:
        kind = ARCHITECTURES[self.drafter.get("architecture", "dflash")].config
        return kind(**{name: _with_tuples(value) for name, value in self.drafter.items()})

    @property
    def history(self) -> History:
        given = {name: value for name, value in self.settings.items() if value is not None}
        settings = {name: given[name] for name in given if name not in _NOT_LEARNED}
        samples, scores = self.inputs["data"]["samples"], (self.score,) if self.score else ()
        return History(self.step, samples, bool(self.inputs.get("init")), settings, scores)


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


class Damaged(Exception):
    """A checkpoint is torn or changed. The message says how."""


def list_checkpoints(folder: Path) -> list[tuple[int, Path]]:
    """List each checkpoint's step and folder, the oldest first."""
    names = (re.fullmatch(r"step-(\d+)", path.name) for path in folder.glob("*"))
    return sorted((int(name[1]), folder / name[0]) for name in names if name)


def newest_whole(
    folder: Path, damaged: list[Path], after_step: int = -1
) -> tuple[Path, Record] | None:
    """Find the newest whole checkpoint, and add those that are passed over to `damaged`."""
    for step, path in reversed(list_checkpoints(folder)):
        if step <= after_step:
            break
        try:
            return path, _read_record(path, step)
        except Damaged as damage:
            _log.error("The checkpoint %s is damaged, and is passed over: %s.", path, damage)
            damaged.append(path)
    return None


def _read_record(folder: Path, step: int | None = None) -> Record:
    try:
        document = json.loads((folder / RECORD_FILE).read_bytes())
        if document["format_version"] <= FORMAT_VERSION:
            document = migrate_checkpoint(document)
            if document.get("score"):
                document["score"] = Score.parse(document["score"])
            names = document.keys() & {field.name for field in dataclasses.fields(Record)}
            record = Record(**{name: document[name] for name in names})
            if step not in (None, record.step):
                raise Damaged(f"{RECORD_FILE} is of step {record.step}")
            if crc32_of(folder / STATE_FILE) != document["state_crc32"]:
                raise Damaged(f"{STATE_FILE} is torn or changed, as its checksum is wrong")
            return record
    except FileNotFoundError as error:
        raise Damaged(f"{Path(error.filename).name} is missing") from None
    except OSError as error:  # it may be whole, so nothing must replace it
        raise InputError(f"cannot read the checkpoint {folder}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError) as error:
        raise Damaged(f"{RECORD_FILE} is torn or changed ({one_line(error)})") from None
    raise InputError(f"a newer release wrote the checkpoint {folder}: upgrade this package")


class CheckpointDrafter(NamedTuple):
    config: DrafterConfig
    weights: dict[str, Tensor]
    target: str | None
    thinking: bool | None
    history: History


def read_as_drafter(folder: Path) -> CheckpointDrafter | None:
    """Read a checkpoint, or a run's newest, as the drafter that the run would have written then.

    None if `folder` is neither, or if the run's own drafter is as new.
    """
    try:
        if not (found := _find(folder)):
            return None
        folder, record = found
        target, dtype = record.target, record.dtype
        if not target:
            with contextlib.suppress(InputError):  # the checkpoint may have left its run
                run = read_config_file(folder.resolve().parent.parent / "resolved-config.toml")
                target, dtype = run.get("target"), run.get("dtype")
        kind = getattr(torch, dtype or "float32")
        with safe_open(folder / STATE_FILE, "pt") as file:
            keys = [key for key in file.keys() if key.startswith(_WEIGHT)]  # noqa: SIM118
            weights = {key.removeprefix(_WEIGHT): file.get_tensor(key).to(kind) for key in keys}
        thinking = record.settings.get("thinking")
        return CheckpointDrafter(record.shape, weights, target, thinking, record.history)
    except Damaged as damage:
        raise InputError(f"the checkpoint {folder} is damaged: {damage}. Use another") from None
    except InputError:
        raise
    except (OSError, KeyError, ValueError, TypeError, AttributeError, SafetensorError) as error:
        raise InputError(f"cannot load the checkpoint {folder}: {one_line(error)}") from None


def _find(folder: Path) -> tuple[Path, Record] | None:
    def holds(name: str) -> bool:
        return os.path.isfile(folder / name)

    if holds("config.json") or not os.path.isdir(folder):
        return None
    if holds(RECORD_FILE) or holds(STATE_FILE):
        return folder, _read_record(folder)
    parent = folder / "checkpoints" if os.path.isdir(folder / "checkpoints") else folder
    if found := newest_whole(parent, [], after_step=_exported_step(folder / "drafter")):
        _log.info("Using the checkpoint %s", found[0])
    elif holds("resolved-config.toml") and not holds("drafter/config.json"):
        remedy = f"try {folder / 'best'}" if holds("best/config.json") else "train it further"
        raise InputError(f"the run in {folder} has no whole checkpoint yet: {remedy}")
    return found


def _exported_step(drafter: Path) -> int:
    """The step of a run's drafter, or -1. A run that was extended has newer checkpoints."""
    try:
        document = json.loads((drafter / "config.json").read_bytes())
        return int(document["dflash_reference"]["history"]["step"])
    except (OSError, ValueError, KeyError, TypeError):
        return -1
