"""SpecForge 0.2.0's training model, from its unpacked wheel."""

import importlib
import sys
import types
from pathlib import Path
from typing import Any

import torch
import transformers

from dflash_reference._drafters.backbone import EmbedAndHead
from dflash_reference._drafters.config import DrafterConfig

_PACKAGES = ("", ".algorithms", ".algorithms.common", ".core", ".modeling", ".modeling.draft")


def import_specforge(folder: Path, name: str) -> Any:
    """Its __init__ files import the whole framework, so the packages are set up without them."""
    for package in _PACKAGES:
        module = types.ModuleType(f"specforge{package}")
        module.__path__ = [str(folder.joinpath(*module.__name__.split(".")))]
        sys.modules.setdefault(module.__name__, module)
    return importlib.import_module(f"specforge.{name}")


def layer_config(ours: DrafterConfig, attention: str) -> Any:
    """Our drafter's shape, as the Qwen3 config that the peers build their layers from."""
    same = ("hidden_size", "vocab_size", "intermediate_size", "head_dim", "sliding_window")
    same += ("num_attention_heads", "num_key_value_heads", "block_size", "num_target_layers")
    config = transformers.Qwen3Config(
        **{name: getattr(ours, name) for name in same},
        num_hidden_layers=len(ours.layer_types),
        layer_types=list(ours.layer_types),
        use_sliding_window=ours.sliding_window is not None,
        rope_parameters={"rope_type": "default", "rope_theta": ours.rope_theta},
        dflash_config={"target_layer_ids": list(ours.target_layer_ids)},
    )
    config._attn_implementation = attention
    return config


def specforge_model(
    folder: Path, ours: DrafterConfig, frozen: EmbedAndHead, **settings: Any
) -> Any:
    """Of our drafter's shape, with its own first weights, on the device and dtype of `frozen`."""
    family = import_specforge(folder, "algorithms.common.dflash_family_model")
    backend = "flex_attention" if frozen.head.is_cuda else "sdpa"
    config = layer_config(ours, backend)
    with frozen.head.device:
        drafter = family.DFlashDraftModel(config).to(frozen.head.dtype)
    head = torch.nn.Linear(ours.hidden_size, ours.vocab_size, bias=False, device="meta")
    head.weight = torch.nn.Parameter(frozen.head, requires_grad=False)
    return family.OnlineDFlashModel(
        drafter,
        head,
        torch.nn.Embedding.from_pretrained(frozen.embedding),
        mask_token_id=ours.mask_token_id,
        block_size=ours.block_size,
        attention_backend=backend,
        **settings,
    )
