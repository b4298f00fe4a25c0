"""speculators 0.9.0's training model, from its unpacked wheel."""

import importlib
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from specforge_peer import layer_config

from dflash_reference._drafters.backbone import EmbedAndHead
from dflash_reference._drafters.config import DrafterConfig


def speculators_model(
    folder: Path, ours: DrafterConfig, frozen: EmbedAndHead, weights: dict[str, torch.Tensor]
) -> tuple[Any, Any]:
    """Return a model of our drafter's shape, and its cross-entropy, which is fused on a GPU."""
    sys.path.append(str(folder))
    # Its models take a type's name from there, and that module needs a server's client.
    sys.modules.setdefault("speculators.train.data", mock.Mock(BatchType=dict))
    speculators, on_gpu = importlib.import_module("speculators"), frozen.head.is_cuda
    config = speculators.DFlashSpeculatorConfig(
        transformer_layer_config=layer_config(ours, "simple_flex_attention" if on_gpu else "sdpa"),
        draft_vocab_size=ours.vocab_size,
        block_size=ours.block_size,
        aux_hidden_state_layer_ids=[tap + 1 for tap in ours.target_layer_ids],
        mask_token_id=ours.mask_token_id,
    )
    with torch.device("meta"):  # its three tables of the vocabulary would start in float32
        model = speculators.DFlashDraftModel(config)
    with frozen.head.device:
        model.rotary_emb = type(model.rotary_emb)(model.rotary_emb.config)
    borrowed = {
        "embed_tokens.weight": frozen.embedding,
        "lm_head.weight": frozen.head,
        "verifier_lm_head.weight": frozen.head,
        "verifier_norm.weight": torch.ones_like(frozen.head[0]),
    }
    model.load_state_dict(borrowed | weights, assign=True)
    if on_gpu:  # torch 2.11 cannot trace the fused loss
        fused = importlib.import_module("speculators.losses.fused")
        fused.fused_ce_loss = torch.compiler.disable(fused.fused_ce_loss)
    return model, speculators.losses.resolve_loss_config("ce", "fused" if on_gpu else "eager")
