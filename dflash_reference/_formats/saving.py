"""Writes a drafter's folder: at the end of training, or from another folder in any format."""

import dataclasses
import functools
from pathlib import Path

import torch
from torch import Tensor

from .._base.devices import dtype_name
from .._base.errors import InputError, writing
from .._base.files import added_folder, new_folder, write_json, write_text
from .._base.tensor_files import HostTensor, write_safetensors
from .._drafters.architectures import ARCHITECTURES
from .._drafters.config import DrafterConfig
from .._settings.decoding import DrafterSettings
from .._target.info import TargetInfo
from .card import model_card
from .dflash import DFLASH_FORMAT
from .format import Export, Format
from .history import History, Score
from .loading import choose_target, load_with_history

_Weights = dict[str, Tensor]


def save_drafter(
    folder: Path,
    config: DrafterConfig,
    weights: _Weights,
    target: TargetInfo | str,
    dtype: torch.dtype,
    thinking: bool | None = None,
    history: History | None = None,
) -> None:
    """Write a drafter in z-lab's format, in the place of any earlier `folder`."""
    config, weights = _with_sorted_taps(config, weights)
    name, info = (target, None) if isinstance(target, str) else (target.name, target)
    export = Export(config, _class_name(config), dtype_name(dtype), name, thinking, info)
    export = dataclasses.replace(export, history=history or History())
    _write(folder, DFLASH_FORMAT, export, weights, replace=True)


def convert(
    settings: DrafterSettings, out: Path, format: Format, scores: tuple[Score, ...] = ()
) -> None:
    """Write a stored drafter to the new folder `out`. Any `scores` replace its own."""
    (drafter, recorded, thinking), history = load_with_history(settings.drafter)
    name = choose_target(settings.target, recorded, settings.drafter)
    try:
        info = TargetInfo(name, settings.trust_remote_code)
    except InputError as error:
        if settings.target:
            raise
        raise InputError(f"{error}. If the drafter's target has moved, give --target") from error
    info.check_fits(drafter.config)
    config, weights = _with_sorted_taps(drafter.config, drafter.state_dict())
    dtype = functools.reduce(torch.promote_types, {weight.dtype for weight in weights.values()})
    export = Export(config, _class_name(config), dtype_name(dtype), info.name, thinking, info)
    history = dataclasses.replace(history, scores=scores or history.scores)
    _write(out, format, dataclasses.replace(export, history=history), weights, replace=False)


def _class_name(config: DrafterConfig) -> str:
    return ARCHITECTURES[config.architecture].class_name


def _with_sorted_taps(config: DrafterConfig, weights: _Weights) -> tuple[DrafterConfig, _Weights]:
    """Sort the taps, and `fc` to match: vLLM and SGLang join them in the layers' order."""
    taps = config.target_layer_ids
    order = sorted(range(len(taps)), key=taps.__getitem__)
    fusion = weights["fc.weight"].detach().unflatten(1, (len(taps), -1))[:, order].flatten(1)
    config = dataclasses.replace(config, target_layer_ids=tuple(sorted(taps)))
    return config, {**weights, "fc.weight": fusion}


def _write(folder: Path, format: Format, export: Export, weights: _Weights, replace: bool) -> None:
    create = new_folder if replace else added_folder
    document, dtype = format.config(export), getattr(torch, export.dtype)
    renamed = {format.tensor_names.get(name, name): weight for name, weight in weights.items()}
    tensors = {
        name: HostTensor(weight.shape, [weight.detach().to("cpu", dtype).flatten()])
        for name, weight in sorted(renamed.items())
    }
    with writing(f"the drafter {folder}"), create(folder) as partial:
        write_json(partial / "config.json", document)
        write_safetensors(partial / "model.safetensors", tensors)
        write_text(partial / "README.md", model_card(format, export))
