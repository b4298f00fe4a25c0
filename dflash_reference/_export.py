"""Drafters on disk, in the format of z-lab's `dflash` package, which vLLM and SGLang read."""

import dataclasses
import json
import os
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from ._errors import InputError, one_line
from ._model.config import FULL, SLIDING, DrafterConfig
from ._model.drafter import Drafter

FORMAT_VERSION = 1
_NESTED = ("mask_token_id", "target_layer_ids")


def save_drafter(
    folder: Path, config: DrafterConfig, weights: dict[str, Tensor], target: str, dtype: torch.dtype
) -> None:
    """Write aside and rename, so that `folder` is whole or absent."""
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
        "dflash_reference": {"format_version": FORMAT_VERSION, "target": target},
    }
    partial = folder.with_name(folder.name + ".partial")
    partial.mkdir(exist_ok=True)
    (partial / "config.json").write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
    tensors = {name: weight.detach().to("cpu", dtype) for name, weight in weights.items()}
    save_file(tensors, partial / "model.safetensors", metadata={"format": "pt"})
    # safetensors makes its file private, which would lock out a server run by another user.
    shutil.copymode(partial / "config.json", partial / "model.safetensors")
    partial.rename(folder)


def load_drafter(folder: str | Path) -> tuple[Drafter, str | None]:
    """Return the drafter, on the CPU, and the name of its target if it records one."""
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
        return Drafter.with_weights(config, weights), ours.get("target")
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
