"""The target's side of decoding one prompt: its cache, and taking rejected drafts back out."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from .._errors import InputError
from .._target import Target


def check_block_verification(target: Target) -> None:
    """Refuse a target that cannot run several tokens after its cache. Mamba's forget the cache."""
    ids, taps = list(range(12)), [target.info.config.num_hidden_layers - 2]
    _, _, cache = target.advance(ids[:8], None, taps, last_only=True)
    _, block, _ = target.advance(ids[8:], cache, taps, last_only=True)
    whole = target.hidden_states(torch.tensor(ids), taps)[0][8:].float()
    tolerance = 0.01 if block.dtype == torch.float32 else 0.2
    if (block - whole).norm() > tolerance * whole.norm():
        raise InputError(
            f"{target.info.name} cannot verify drafts: in this transformers, several tokens run "
            "after its cache give other results than one whole pass"
        )


def decode_plainly(target: Target, prompt: list[int], max_new_tokens: int) -> list[int]:
    session, stop_tokens = TargetSession(target, taps=()), target.stop_tokens
    tokens = [session.extend(prompt)[0]]
    while len(tokens) < max_new_tokens and tokens[-1] not in stop_tokens:
        tokens.append(session.extend(tokens[-1:])[0])
    return tokens


class TargetSession:
    def __init__(self, target: Target, taps: Sequence[int]) -> None:
        self._target, self._taps = target, taps
        self._cache: Any = None

    def extend(self, ids: Sequence[int]) -> tuple[int, Tensor]:
        """Append tokens for good. Return the greedy token after them, and their taps."""
        choices, taps, self._cache = self._target.advance(
            ids, self._cache, self._taps, last_only=True
        )
        return choices[-1], taps

    def verify(self, anchor: int, drafts: Sequence[int]) -> tuple[list[int], Tensor]:
        """Append the anchor and the drafts that the target agrees with.

        Return those drafts followed by the target's own next token, and the appended rows' taps.
        """
        before, block = self._snapshot(), [anchor, *drafts]
        choices, taps, self._cache = self._target.advance(
            block, self._cache, self._taps, last_only=False
        )
        kept = 1
        while kept < len(block) and block[kept] == choices[kept - 1]:
            kept += 1
        if kept < len(block):
            if before is None:
                self._cache.crop(kept - len(block))
            else:
                self._cache = before
                self.extend(block[:kept])
        return choices[:kept], taps[:kept]

    def _snapshot(self) -> Any:
        """A copy of the cache, or None if cropping it is exact.

        A recurrent state has absorbed the rejected drafts, and a sliding window has dropped rows
        for them. Cropping either is wrong, at times in silence, so they are restored and the
        accepted tokens run again.
        """
        layers = getattr(self._cache, "layers", [None])
        plain = [layer for layer in layers if type(layer) is DynamicLayer]
        if len(plain) == len(layers):
            return None
        # Plain layers replace their tensors and never write into them, so those can be shared.
        shared = {id(tensor): tensor for layer in plain for tensor in (layer.keys, layer.values)}
        return copy.deepcopy(self._cache, shared)
