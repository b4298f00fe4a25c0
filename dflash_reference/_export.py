"""Drafters on disk, in the format of z-lab's `dflash` package, which vLLM and SGLang read."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ._errors import InputError, one_line, writing
from ._model.config import FULL, SLIDING, DrafterConfig
from ._model.drafter import Drafter
from ._storage import HostTensor, new_folder, write_json, write_safetensors

FORMAT_VERSION = 1
_NESTED = ("mask_token_id", "target_layer_ids")


class Exported(NamedTuple):
    drafter: Drafter  # on the CPU
    target: str | None  # if it records one
    thinking: bool | None


def save_drafter(
    folder: Path,
    config: DrafterConfig,
    weights: dict[str, Tensor],
    target: str,
    dtype: torch.dtype,
    thinking: bool | None = None,
) -> None:
    fields = dataclasses.asdict(config)
    nested = {name: fields.pop(name) for name in _NESTED}
    document = {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "dtype": str(dtype).removeprefix("torch."),
        **fields,
        "num_hidden_layers": len(config.layer_types),
        "hidden_act": "silu",
        "attention_bias": False,
        "tie_word_embeddings": False,
        "use_sliding_window": SLIDING in config.layer_types,
        # Readers differ in where they look for these two, so each is written twice.
        "rope_parameters": {"rope_type": "default", "rope_theta": config.rope_theta},
        "dflash_config": {**nested, "block_size": config.block_size},
        "dflash_reference": {
            "format_version": FORMAT_VERSION,
            "target": target,
            "thinking": thinking,
        },
    }
    tensors = {
        name: HostTensor(weight.shape, [weight.detach().to("cpu", dtype).flatten()])
        for name, weight in sorted(weights.items())
    }
    with writing(f"the drafter {folder}"), new_folder(folder) as partial:
        write_json(partial / "config.json", document)
        write_safetensors(partial / "model.safetensors", tensors)


def load_drafter(folder: str | Path) -> Exported:
    folder = Path(os.path.expanduser(folder))
    if not os.path.isfile(folder / "config.json"):
        hint = f": try {folder / 'drafter'}" if os.path.isdir(folder / "drafter") else ""
        raise InputError(f"{folder} is not a drafter folder, as it has no config.json{hint}")
    try:
        document = json.loads((folder / "config.json").read_text(encoding="utf-8-sig"))
        ours = document.get("dflash_reference", {})
        if ours.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
            raise ValueError("a newer release wrote it, so upgrade this package")
        config = _parse_config(document)
        weights = load_file(folder / "model.safetensors")
    except KeyError as error:
        raise InputError(f"{folder} is not a DFlash drafter: config.json has no {error}") from None
    except (OSError, ValueError, TypeError, AttributeError, SafetensorError) as error:
        raise InputError(f"cannot load the drafter in {folder}: {one_line(error)}") from None
    try:
        return Exported(
            Drafter.with_weights(config, weights), ours.get("target"), ours.get("thinking")
        )
    except RuntimeError as error:
        raise InputError(
            f"the weights in {folder} do not fit its config.json: {one_line(error)}"
        ) from None


def _parse_config(document: dict[str, Any]) -> DrafterConfig:
    rope = {**(document.get("rope_parameters") or {}), **(document.get("rope_scaling") or {})}
    flat = {**document, **document["dflash_config"], **rope}
    scaled = {rope.get("rope_type"), rope.get("type")} - {None, "default"}
    if scaled or flat.get("is_causal") is not None:
        raise ValueError("scaled RoPE and is_causal are not supported")
    flat["layer_types"] = tuple(flat.get("layer_types") or [FULL] * flat["num_hidden_layers"])
    flat["target_layer_ids"] = tuple(flat["target_layer_ids"])
    flat.setdefault("sliding_window", None)
    return DrafterConfig(
        **{field.name: flat[field.name] for field in dataclasses.fields(DrafterConfig)}
    )
