"""Loads a target's embedding, final norm and head, and reads nothing else of its checkpoint."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.utils.hub import cached_file

from .._drafters.backbone import EmbedAndHead
from .info import TargetInfo, loading_target
from .placement import Placement

_FINAL_NORMS = (
    *("norm", "ln_f", "norm_f", "final_norm", "final_layernorm", "final_layer_norm"),
    "embedding_norm",  # LFM2's, despite the name
)
# Config keys of models with several residual streams, which they mix before the final norm.
_STREAM_COUNTS = ("hc_mult", "hc_count", "altup_num_inputs")
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_NO_PLAIN_FORM = "give --target a checkpoint that stores it unquantized, or omit --hidden-states"


class OuterModules(NamedTuple):
    """What lies before and after a target's layers, in host memory."""

    embed_and_head: EmbedAndHead
    final_norm: nn.Module | None  # None if no known norm leads from the last layer to the head

    def fingerprint(self) -> dict[str, Any]:
        """Hash the weights in bfloat16. It never equals the fingerprint of a whole target."""
        frozen, digest = self.embed_and_head, hashlib.sha256()
        norm_weights = self.final_norm.parameters() if self.final_norm else ()
        for weight in (frozen.embedding, frozen.head, *norm_weights):
            digest.update(weight.detach().bfloat16().contiguous().view(torch.uint8).numpy().data)
        return {"target_weights": {"embedding, norm and head": digest.hexdigest()[:16]}}


def load_without_layers(info: TargetInfo, dtype: torch.dtype) -> OuterModules:
    """Fill three modules of the target's skeleton. Only the shards that hold them are fetched."""
    with loading_target(f"{info.name} without its layers"):
        model = info.skeleton()
        embedding, norm = model.get_input_embeddings(), _final_norm(model, info)
        _fill(
            model, filter(None, (embedding, norm, model.get_output_embeddings())), info.name, dtype
        )
        if embedding.weight.shape[1] != info.config.hidden_size:
            raise ValueError("its embedding has another width than its layers")
        frozen = Placement(torch.device("cpu"), dtype).embed_and_head(model)
    return OuterModules(dataclasses.replace(frozen, transform=info.logit_transform), norm)


def _final_norm(model: Any, info: TargetInfo) -> nn.Module | None:
    """Find the norm beside the layers of the text model, which also holds the embedding."""
    embedding = model.get_input_embeddings()
    decoder = next(each for each in model.modules() if embedding in each.children())
    norms: list[nn.Module] = [
        module for name, module in decoder.named_children() if name in _FINAL_NORMS
    ]
    has_streams = any((getattr(info.config, key, None) or 1) > 1 for key in _STREAM_COUNTS)
    return norms[0] if len(norms) == 1 and not has_streams else None


def _fill(model: Any, modules: Iterable[nn.Module], name: str, dtype: torch.dtype) -> None:
    files = _files_of_keys(name)
    keys = _stored_keys(model, files)
    paths = {module: path for path, module in model.named_modules()}
    aliases: dict[Tensor, list[str]] = {}  # tied weights are stored under one of their names
    for path, weight in model.named_parameters(remove_duplicate=False):
        aliases.setdefault(weight, []).append(path)
    loaded: dict[str, Tensor] = {}
    for module in modules:
        prefix, weights = f"{paths[module]}.", {}
        stored = {path.removeprefix(prefix) for path in keys if path.startswith(prefix)}
        if scales := sorted(stored - module.state_dict().keys()):
            raise ValueError(f"{prefix}{scales[0]} shows a quantized module: {_NO_PLAIN_FORM}")
        for part, empty in module.state_dict(keep_vars=True).items():
            path = prefix + part
            found = [keys[each] for each in (path, *aliases.get(empty, ())) if each in keys]
            if not found:
                raise ValueError(f"its files have no {path} in the form that the model uses")
            if (key := found[0]) not in loaded:
                loaded[key] = _read(name, files[key], key, empty.shape).to(dtype, copy=True)
            weights[part] = loaded[key]
        module.load_state_dict(weights, assign=True)


def _files_of_keys(name: str) -> dict[str, str]:
    """Map each stored tensor's key to its file. As in transformers, a single file comes first."""
    optional = {"_raise_exceptions_for_missing_entries": False}
    if single := cached_file(name, "model.safetensors", **optional):
        with safetensors.safe_open(single, "pt") as file:
            return dict.fromkeys(file.keys(), "model.safetensors")
    if index := cached_file(name, "model.safetensors.index.json", **optional):
        return dict(json.loads(Path(index).read_bytes())["weight_map"])
    raise ValueError("it has no model.safetensors or index of shards: save it in that format")


def _stored_keys(model: Any, keys: Iterable[str]) -> dict[str, str]:
    """Map the model's names to stored keys, as transformers does, unless it converts the tensor."""
    rules, expected, found = get_model_conversion_mapping(model), model.state_dict(), {}
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    for key in keys:
        path, converter = rename_source_key(
            key, renamings, converters, model.base_model_prefix, expected
        )
        if path not in expected and key in expected:
            found[key] = key
        elif converter is None:
            found[path] = key
    return found


def _read(name: str, file_name: str, key: str, shape: torch.Size) -> Tensor:
    with safetensors.safe_open(str(cached_file(name, file_name)), "pt") as file:
        weight: Tensor = file.get_tensor(key)
    if weight.dtype not in _DTYPES:
        raise ValueError(f"{key} is stored as {weight.dtype}: {_NO_PLAIN_FORM}")
    if weight.shape != shape:
        raise ValueError(f"{key} has shape {list(weight.shape)}, and its config says {list(shape)}")
    return weight
