"""PEFT adapters, such as LoRA: finding the base model, and applying the adapter to it."""

import importlib.util
import json
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open
from torch import nn
from transformers.utils.hub import cached_file
from transformers.utils.peft_utils import find_adapter_config_file

# Weights of other modalities, and the second copies that peft saves of a grown embedding.
_UNUSED = re.compile(r"vis(ion|ual)|audio|multi_?modal|projector|\.modules_to_save\.weight")
_SCALING_KEYS = ("lora_alpha", "alpha", "alpha_pattern", "use_rslora", "scaling")


class Adapter(NamedTuple):
    name: str
    base: str  # where the config and the other weights are
    tokenizer: str  # where that is
    vocab_size: int  # the rows of the embedding or head that it brings, or 0
    scaling: dict[str, Any]  # the settings that scale its weights


def find_adapter(name: str) -> Adapter | None:
    """Read a target's adapter config, if it has one. Without peft, transformers would ignore it."""
    if not (path := find_adapter_config_file(name)):
        return None
    if not importlib.util.find_spec("peft"):
        raise ValueError("it is a PEFT adapter, which needs that package: pip install peft")
    config = json.loads(Path(path).read_bytes())
    if config.get("num_virtual_tokens") or config.get("alora_invocation_tokens"):
        raise ValueError("its adapter changes the prompt or depends on it, which is not supported")
    base = name if os.path.isfile(Path(name, "config.json")) else config["base_model_name_or_path"]
    if not base or not (os.path.isdir(base) or re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", base)):
        raise ValueError(
            f"its base model {base} is gone: correct base_model_name_or_path in {path}"
        )
    tokenizer = name if _file_of(name, "tokenizer_config.json") else base
    scaling = {key: config[key] for key in _SCALING_KEYS if config.get(key)}
    return Adapter(name, base, tokenizer, _vocab_size(name), scaling)


def _file_of(name: str, file: str) -> str | None:
    ignored: Any = {"_raise_exceptions_for_missing_entries": False}
    return cached_file(name, file, _raise_exceptions_for_connection_errors=False, **ignored)


def _vocab_size(name: str) -> int:
    """Fine-tunes that add tokens store the grown embedding with the adapter."""
    if not (path := _file_of(name, "adapter_model.safetensors")):
        return 0
    with safe_open(path, "pt") as file:
        whole = filter(
            re.compile(r"(embed_tokens|lm_head)(\.base_layer)?\.weight$").search, file.keys()
        )
        return max((file.get_slice(key).get_shape()[0] for key in whole), default=0)


def load_adapter(model: Any, adapter: Adapter) -> None:
    """Apply the adapter with peft's own loader: transformers' drops DoRA's magnitudes."""
    import peft

    modules = dict(model.named_modules())
    if not hasattr(model, "peft_config"):  # transformers injects one that lies beside its base
        if adapter.vocab_size not in (0, model.config.get_text_config().vocab_size):
            model.resize_token_embeddings(adapter.vocab_size, mean_resizing=False)
        peft.inject_adapter_in_model(peft.PeftConfig.from_pretrained(adapter.name), model)
    stored = peft.load_peft_weights(adapter.name, device="cpu")
    weights = {_own_key(key, modules): stored[key] for key in stored}
    report = peft.set_peft_model_state_dict(model, weights)
    missing = [key for key in report.missing_keys if is_adapter_key(key)]
    if misfits := [key for key in missing + report.unexpected_keys if not _UNUSED.search(key)]:
        raise ValueError(
            f"its adapter does not fit {adapter.base} as loaded here, at {misfits[0]}: merge the "
            "two with peft's merge_and_unload, and use that"
        )


def is_adapter_key(key: str) -> bool:
    return "default" in key.split(".")


def _own_key(key: str, modules: Collection[str]) -> str:
    """Rename a weight of the text model, which a vision wrapper may or may not have held."""
    key = key.removeprefix("base_model.model.")
    outer = re.match(r"(?:model\.)?language_model\.(?:model\.)?|model\.", key)
    rest = key[outer.end() :] if outer else key
    prefixes = ("model.language_model.", "model.", "")
    return next((each + rest for each in prefixes if each + rest.partition(".")[0] in modules), key)


def merge_adapter(model: Any) -> None:
    """Fold the adapter into dense weights, so that the target runs as fast as its base."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    head = model.get_output_embeddings()
    head = head.get_base_layer() if isinstance(head, BaseTunerLayer) else head
    embedding = model.get_input_embeddings()
    if isinstance(embedding, BaseTunerLayer) or head is not model.get_output_embeddings():
        head.weight = nn.Parameter(head.weight.clone())  # or a tied pair would both be changed
    for name, module in reversed(list(model.named_modules())):
        if hasattr(module, "unload_and_optionally_merge_module"):
            options = {"merge": True, "safe_merge": False, "adapter_names": None}
            model.set_submodule(name, module.unload_and_optionally_merge_module(**options))
        elif isinstance(module, BaseTunerLayer):
            module.merge()
            model.set_submodule(name, module.get_base_layer())
    del model.peft_config
    model._hf_peft_config_loaded = False
