"""Tries a target's cache and its padded batches on a few tokens, against one whole pass.

In some families transformers gets those wrong in silence, and which they are changes by release.
"""

import enum
import functools
import logging
import weakref
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from .._target.model import Target
from .padded_batch import generate_padded

_log = logging.getLogger(__name__)

# Given several tokens, Mamba 1's layers forget their state. In bfloat16 a probe could miss that.
_MAMBA_1 = {"mamba", "falcon_mamba", "jamba", "zamba"}

Finding = TypeVar("Finding")


class CacheUse(enum.Enum):
    """What can run after the cache."""

    BLOCKS = enum.auto()
    TOKENS = enum.auto()  # one at a time
    NONE = enum.auto()


def _once_per_target(probe: Callable[[Target], Finding]) -> Callable[[Target], Finding]:
    findings: weakref.WeakKeyDictionary[Target, Finding] = weakref.WeakKeyDictionary()

    @functools.wraps(probe)
    def recall(target: Target) -> Finding:
        if target not in findings:
            findings[target] = probe(target)
        return findings[target]

    return recall


@_once_per_target
def cache_use(target: Target) -> CacheUse:
    def after_cache(size: int, ids: Tensor) -> Tensor:
        (_, cache), logits = target.advance(ids[:6], None, (), last_only=True), []
        for start in range(6, len(ids), size):
            piece, positions = ids[start : start + size], target.positions(start, size)
            result, cache = target.advance(piece, cache, (), last_only=False, **positions)
            logits.append(result.logits)
        return torch.cat(logits)

    if target.info.is_checked:
        return CacheUse.BLOCKS
    if not _is_exact(target, functools.partial(after_cache, 1)):
        _log.warning(
            "This target has no cache that works in this transformers, so decoding is slow: each "
            "pass runs the whole text."
        )
        return CacheUse.NONE
    is_mamba_1 = target.info.config.model_type in _MAMBA_1
    if is_mamba_1 or not _is_exact(target, functools.partial(after_cache, 3)):
        _log.warning(
            "This target's cache takes only one token at a time in this transformers, so drafts "
            "bring no speed here. Acceptance is unaffected."
        )
        return CacheUse.TOKENS
    return CacheUse.BLOCKS


@_once_per_target
def pads_exactly(target: Target) -> bool:
    """Whether a row of `generate_padded` gets the logits that it would get alone."""

    def in_padded_row(ids: Tensor) -> Tensor:
        logits: list[Tensor] = []

        def follow_ids(scores: Tensor) -> Tensor:
            logits.append(scores[0])
            return ids[min(6 + len(logits), len(ids) - 1)].repeat(2)

        generate_padded(target, [ids[:7].tolist(), 2 * ids.tolist()], follow_ids, 6, ())
        return torch.stack(logits)

    # BART's kind has a table of positions that counts the padding. Rounding could hide that.
    has_table = any(name.endswith("embed_positions") for name, _ in target.model.named_modules())
    counts_padding = has_table and not target.positions(0, 1)
    if target.info.is_checked or (not counts_padding and _is_exact(target, in_padded_row)):
        return True
    _log.warning(
        "This target gives other results in a padded batch in this transformers, so it answers one "
        "prompt at a time."
    )
    return False


def _is_exact(target: Target, last_logits: Callable[[Tensor], Tensor]) -> bool:
    """`last_logits` computes those of the last 6 of 12 tokens."""
    ids = target.probe_ids(12)
    expected = target.logits(ids)[6:]
    try:
        return target.agree(last_logits(ids), expected)
    except torch.OutOfMemoryError:
        raise
    except Exception:  # a family that lacks a feature fails in any of Python's ways
        _log.debug("A probe of the target failed", exc_info=True)
        return False
