"""Read a drafter in z-lab's format, from a folder or from the hub."""

import json
import logging
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from .._base.errors import InputError, one_line
from .._drafters.architectures import build_drafter
from .._drafters.backbone import Drafter
from .._drafters.config import DrafterConfig
from .checkpoint import read_as_drafter
from .dflash import FORMAT_VERSION
from .history import History
from .parsing import parse_config, unknown_keys

_log = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_MASK_EMBEDDING = "mask_embedding.pt"  # vLLM puts it in the place of the mask token's row
# DSpark's own trainer stores the target's embedding and head, which it keeps frozen.
_TARGETS_TENSORS = ("embed_tokens.weight", "lm_head.weight")
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Exported(NamedTuple):
    drafter: Drafter  # on the CPU
    target: str | None  # if it records one
    thinking: bool | None


def load_drafter(folder: str | Path) -> Exported:
    """Load and check a drafter: a folder, a checkpoint, a run's latest, or a hub name."""
    return load_with_history(folder)[0]


def load_with_history(folder: str | Path) -> tuple[Exported, History]:
    if checkpoint := read_as_drafter(Path(os.path.expanduser(folder))):
        config, weights, target, thinking, history = checkpoint
        if mismatch := _mismatch(config, weights):
            raise InputError(f"the weights in {folder} do not fit its checkpoint.json: {mismatch}")
        return Exported(build_drafter(config, weights), target, thinking), history
    local, failure = _locate(os.path.expanduser(folder)), f"cannot load the drafter in {folder}"
    try:
        document = _read_json(local / "config.json")
        target, thinking = _recorded(document)
        history = History.parse((document.get("dflash_reference") or {}).get("history") or {})
        config = parse_config(document)
        weights = _read_weights(local)
    except KeyError as error:
        raise InputError(f"{failure}: config.json has no {error}") from None
    except (OSError, ValueError, TypeError, AttributeError, SafetensorError) as error:
        raise InputError(f"{failure}: {one_line(error)}") from None
    if config.architecture == "dspark" and (copies := weights.keys() & _TARGETS_TENSORS):
        weights = {name: weights[name] for name in weights if name not in copies}
        unused = " and ".join(sorted(copies))
        _log.warning("The drafter %s has %s: the target's are used instead.", folder, unused)
    if mismatch := _mismatch(config, weights):
        raise InputError(f"the weights in {folder} do not fit its config.json: {mismatch}")
    if unknown := unknown_keys(document):
        _log.warning("The drafter %s has settings that are ignored: %s", folder, ", ".join(unknown))
    return Exported(build_drafter(config, weights), target, thinking), history


def choose_target(given: str | Path | None, recorded: str | None, folder: str | Path) -> str | Path:
    if not (name := given or recorded):
        raise InputError(f"the drafter in {folder} does not record its target: give --target")
    return name


def _locate(name: str) -> Path:
    folder = Path(name)
    if not os.path.lexists(folder) and _HUB_NAME.fullmatch(name):
        files = ["config.json", "model*.safetensors", _INDEX, _MASK_EMBEDDING]
        try:
            folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=files))
        except Exception as error:  # which kinds depends on the hub's HTTP client
            raise InputError(
                f"{name} is not a drafter folder, nor can it be had from the hub: {one_line(error)}"
            ) from error
    for each in (folder, folder / "drafter"):
        if os.path.isfile(each / "config.json"):
            return each
    raise InputError(f"{name} is not a drafter folder, as it has no config.json or checkpoint")


def _read_json(path: Path) -> dict[str, Any]:
    document = json.loads(path.read_text(encoding="utf-8-sig"))
    if not isinstance(document, dict):
        raise ValueError(f"{path.name} does not hold a JSON object")
    return document


def _recorded(document: dict[str, Any]) -> tuple[str | None, bool | None]:
    ours = document.get("dflash_reference") or {}
    if ours.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
        raise ValueError("a newer release wrote it, so upgrade this package")
    target, thinking = ours.get("target"), ours.get("thinking")
    if not (isinstance(target, str | None) and isinstance(thinking, bool | None)):
        raise ValueError("dflash_reference must hold a name as target, and a boolean as thinking")
    return target, thinking


def _read_weights(folder: Path) -> dict[str, Tensor]:
    if (folder / _MASK_EMBEDDING).exists():
        raise ValueError(f"{_MASK_EMBEDDING}, a mask embedding of its own, is not supported")
    if (folder / _WEIGHTS).exists():
        return load_file(folder / _WEIGHTS)
    if not (folder / _INDEX).exists():
        raise ValueError(f"it has neither {_WEIGHTS} nor {_INDEX}")
    weights: dict[str, Tensor] = {}
    for shard in sorted(set(_read_json(folder / _INDEX).get("weight_map", {}).values())):
        if Path(shard).name != shard:
            raise ValueError(f"{_INDEX} lists {shard}, which is not in this folder")
        weights |= load_file(folder / shard)
    return weights


def _mismatch(config: DrafterConfig, weights: dict[str, Tensor]) -> str | None:
    expected = build_drafter(config).state_dict()
    if extra := weights.keys() - expected.keys():
        return f"{_first_of(extra)} would not be used"
    if missing := expected.keys() - weights.keys():
        return f"{_first_of(missing)} cannot be found"
    for name, weight in weights.items():
        if weight.shape != expected[name].shape:
            return f"{name} is {list(weight.shape)} in place of {list(expected[name].shape)}"
        if weight.dtype not in _DTYPES:
            return f"{name} is in {weight.dtype}, which is not supported"
    return None


def _first_of(names: set[str]) -> str:
    return min(names) + (f" and {len(names) - 1} more" if len(names) > 1 else "")
