"""Write a drafter's folder: at the end of training, or from another folder in any format."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from .._errors import InputError, writing
from .._model.config import DrafterConfig
from .._storage import (
    HostTensor,
    added_folder,
    new_folder,
    write_json,
    write_safetensors,
    write_text,
)
from .._target import TargetInfo
from . import formats
from .card import model_card
from .loading import choose_target, load_drafter

_NO_FLAG_HELPS = "No training flag changes that: keep --format dflash"


def save_drafter(
    folder: Path,
    config: DrafterConfig,
    weights: dict[str, Tensor],
    target: str,
    dtype: torch.dtype,
    thinking: bool | None = None,
) -> None:
    """In z-lab's format, in the place of any earlier `folder`."""
    config, weights = _with_rising_taps(config, weights)
    document = formats.dflash_config(config, dtype, target, thinking)
    with writing(f"the drafter {folder}"), new_folder(folder) as partial:
        _fill(partial, document, weights, dtype, model_card("dflash", config, target, thinking))


def convert(
    source: str | Path, out: Path, format: str, target: str | Path | None, trust_remote_code: bool
) -> None:
    drafter, remembered, thinking = load_drafter(source)
    name = choose_target(target, remembered, source)
    try:
        info = TargetInfo(name, trust_remote_code)
    except InputError as error:
        if target:
            raise
        raise InputError(f"{error}. If the drafter's target has moved, give --target") from error
    info.check_fits(drafter.config)
    config, weights = _with_rising_taps(drafter.config, drafter.state_dict())
    dtype = functools.reduce(torch.promote_types, {weight.dtype for weight in weights.values()})

    if format == "speculators":
        architectures = info.stored_config.get("architectures") or []
        document = formats.speculators_config(config, dtype, info.name, architectures)
        if _skeleton(info, trust_remote_code).get_output_embeddings().bias is not None:
            reason = "it would leave out the bias of the target's head"
            raise formats.inexpressible(format, reason, _NO_FLAG_HELPS)
    elif format == "transformers":
        document = formats.transformers_config(config, dtype)
        if hasattr(_skeleton(info, trust_remote_code).get_input_embeddings(), "embed_scale"):
            reason = "it would scale the target's embedding, which the drafter learned unscaled"
            raise formats.inexpressible(format, reason, _NO_FLAG_HELPS)
        weights = {formats.TRANSFORMERS_NAMES.get(key, key): weights[key] for key in weights}
    else:
        document = formats.dflash_config(config, dtype, info.name, thinking)
    with writing(f"the drafter {out}"), added_folder(out) as partial:
        _fill(partial, document, weights, dtype, model_card(format, config, info.name, thinking))


def _with_rising_taps(
    config: DrafterConfig, weights: dict[str, Tensor]
) -> tuple[DrafterConfig, dict[str, Tensor]]:
    """The same function. vLLM and SGLang join taps in the layers' order, whatever is listed."""
    taps = config.target_layer_ids
    order = sorted(range(len(taps)), key=taps.__getitem__)
    fusion = weights["fc.weight"].detach().unflatten(1, (len(taps), -1))[:, order].flatten(1)
    config = dataclasses.replace(config, target_layer_ids=tuple(sorted(taps)))
    return config, {**weights, "fc.weight": fusion}


def _skeleton(target: TargetInfo, trust_remote_code: bool) -> Any:
    """The target's modules, without their weights."""
    trust = {"trust_remote_code": trust_remote_code}
    config = transformers.AutoConfig.from_pretrained(target.name, **trust)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, **trust)


def _fill(
    folder: Path,
    document: dict[str, Any],
    weights: dict[str, Tensor],
    dtype: torch.dtype,
    card: str,
) -> None:
    tensors = {
        name: HostTensor(weight.shape, [weight.detach().to("cpu", dtype).flatten()])
        for name, weight in sorted(weights.items())
    }
    write_json(folder / "config.json", document)
    write_safetensors(folder / "model.safetensors", tensors)
    write_text(folder / "README.md", card)
