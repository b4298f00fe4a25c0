"""Chooses the shape of a new drafter, to fit its target."""

import logging
from typing import Any

import numpy as np

from .._base.errors import InputError
from .._data.token_store import TokenStore
from .._drafters.architectures import with_architecture
from .._drafters.config import FULL, SLIDING, DrafterConfig
from .._settings.recipes import Recipe
from .._settings.training import SLIDING_WINDOW, TrainConfig
from .._target.info import TargetInfo

_log = logging.getLogger(__name__)


def drafter_config(
    config: TrainConfig, recipe: Recipe, target: TargetInfo, samples: TokenStore
) -> DrafterConfig:
    """Build a new drafter's config. It must not inherit the target's partial or scaled RoPE."""
    source, depth = target.config, target.config.num_hidden_layers
    target.check_can_have_drafter()
    taps = tuple(config.taps or spread_taps(depth, recipe.taps))
    if not all(0 <= tap < depth - 1 for tap in taps):
        raise InputError(
            f"--taps must be from 0 to {depth - 2}: the target has {depth} layers, and the last "
            "one's output is not available before its norm"
        )
    layers = config.layers or min(recipe.layers, max(depth // 4, 1))
    window = SLIDING_WINDOW if config.sliding_window is None else config.sliding_window
    sliding = layers - 1 if window else 0
    block_size = config.block_size or recipe.block_size
    if sliding and window < block_size:
        raise InputError(f"--sliding-window must be 0, or at least the block size, {block_size}")
    heads, key_heads, head_dim = attention_shape(source)
    width = config.intermediate_size or getattr(source, "intermediate_size", None)
    rope = getattr(source, "rope_parameters", None) or {}
    positions = getattr(source, "max_position_embeddings", None) or 0
    shared = DrafterConfig(
        hidden_size=source.hidden_size,
        vocab_size=source.vocab_size,
        intermediate_size=width if isinstance(width, int) else 3 * source.hidden_size,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        head_dim=head_dim,
        layer_types=(SLIDING,) * sliding + (FULL,) * (layers - sliding),
        sliding_window=window if sliding else None,
        is_causal=False,  # engines have one causal flag for all layers
        block_size=block_size,
        mask_token_id=_mask_token(config.mask_token_id, target, samples),
        target_layer_ids=taps,
        num_target_layers=depth,
        rope_theta=float(rope.get("rope_theta", 1e6)),
        max_position_embeddings=positions if positions > 0 else 32768,
    )
    return with_architecture(shared, config.architecture or "dflash")


def spread_taps(depth: int, count: int) -> list[int]:
    """Space taps from layer 1 to the third from last, as z-lab does; fewer in a shallow target."""
    if depth < 5:
        return list(range(max(depth - 1, 1)))[-count:]
    return sorted({round(1 + index * (depth - 4) / (count - 1)) for index in range(count)})


def attention_shape(source: Any) -> tuple[int, int, int]:
    """Query heads, key heads and head size: the target's, if that size suits flex_attention."""
    heads = getattr(source, "num_attention_heads", None)
    head_dim = heads and (getattr(source, "head_dim", None) or source.hidden_size // heads)
    if heads and head_dim in (16, 32, 64, 128):
        return heads, getattr(source, "num_key_value_heads", None) or heads, head_dim
    head_dim = 128 if source.hidden_size >= 512 else 16
    heads = 2 ** (max(source.hidden_size // head_dim, 1).bit_length() - 1)
    return heads, max(heads // 4, 1), head_dim


def _mask_token(chosen: int | None, target: TargetInfo, samples: TokenStore) -> int:
    """Choose the mask token: an existing embedding row that text never uses."""
    tokenizer, rows = target.tokenizer, target.config.vocab_size
    used = samples.used_tokens
    if chosen is not None:
        if chosen >= rows:
            raise InputError(f"--mask-token-id must be below the target's vocabulary size, {rows}")
        # Not an error, since a run that resumes passes the token that it began with.
        if chosen in target.stop_tokens or used[chosen]:
            _log.warning(
                "--mask-token-id %d is %r, which %s. The drafter cannot tell it from a masked "
                "slot: leave the flag out to get an unused token.",
                chosen,
                tokenizer.decode([chosen]),
                "ends the target's turn" if chosen in target.stop_tokens else "occurs in the data",
            )
        return chosen
    roles = {tokenizer.bos_token_id, tokenizer.pad_token_id, *target.stop_tokens}
    special = [token for token, added in tokenizer.added_tokens_decoder.items() if added.special]
    for token in (tokenizer.mask_token_id, len(tokenizer), *sorted(special, reverse=True)):
        if token is not None and token < rows and not used[token] and token not in roles:
            return int(token)
    token = int(np.flatnonzero(used == used.min())[-1])
    _log.warning(
        "The target has no spare token, so ordinary token %d fills the masked slots. If text may "
        "contain it, choose another with --mask-token-id.",
        token,
    )
    return token
