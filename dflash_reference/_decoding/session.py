"""The target's side of decoding: its cache, and taking rejected drafts back out."""

import copy
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from .._errors import InputError
from .._runtime.pulse import beat
from .._target import Pass, Target
from .choosing import Chooser, Greedy

# Accepted tokens that may ride along with each block. On a GPU, more rows cost next to nothing.
_MOST_PENDING = {"cpu": 8, "cuda": 48}


class Session(Protocol):
    """One prompt at a time. A result is valid until the next call."""

    def start(self, prompt: list[int], with_taps: bool) -> Pass:
        """Forget the last prompt. Only the last token's logits are returned."""

    def step(self, token: int) -> Tensor:
        """Append a token for good, and return its logits."""

    def verify(self, block: Tensor) -> Pass:
        """Run a block on trial. `keep` must follow."""

    def keep(self, count: int) -> None:
        """Append the block's first `count` tokens, and drop the others."""


def decode_plainly(target: Target, prompt: list[int], max_new_tokens: int) -> list[int]:
    return decode(CachedSession(target, ()), Greedy(), prompt, max_new_tokens, target.stop_tokens)


def decode(
    session: Session, chooser: Chooser, prompt: list[int], max_new_tokens: int, stops: set[int]
) -> list[int]:
    """Without a drafter."""
    tokens = [chooser.choose(session.start(prompt, with_taps=False).logits)]
    while len(tokens) < max_new_tokens and tokens[-1] not in stops:
        beat()
        tokens.append(chooser.choose(session.step(tokens[-1])))
    return tokens


def check_block_verification(target: Target) -> None:
    """Refuse a target that cannot run several tokens after its cache. Mamba's forget the cache."""
    ids, taps = torch.arange(12, device=target.device), [target.info.config.num_hidden_layers - 2]
    _, cache = target.advance(ids[:8], None, taps, last_only=True)
    block = target.advance(ids[8:], cache, taps, last_only=True)[0].taps
    whole = target.hidden_states(ids, taps)[0][8:].float()
    tolerance = 0.01 if block.dtype == torch.float32 else 0.2
    if (block - whole).norm() > tolerance * whole.norm():
        raise InputError(
            f"{target.info.name} cannot verify drafts: in this transformers, several tokens run "
            "after its cache give other results than one whole pass"
        )


class CachedSession:
    """For any target, with the cache that transformers gives it.

    A recurrent state has absorbed the rejected drafts, and a sliding window has dropped rows for
    them. Cropping either is wrong, at times in silence. So such a cache is restored from a copy,
    and the accepted tokens run again in front of the next block, which spares a pass.
    """

    def __init__(self, target: Target, taps: Sequence[int]) -> None:
        self._target, self._taps = target, taps
        self._cache: Any = None
        self._before: Any = None
        self._pending = self._on_trial = self._tensor([])  # what the cache lacks, and may lose

    def start(self, prompt: list[int], with_taps: bool) -> Pass:
        self._cache, self._pending = None, self._tensor([])
        return self._advance(self._tensor(prompt), with_taps, last_only=True)

    def step(self, token: int) -> Tensor:
        return self._advance(self._tensor([token]), with_taps=False, last_only=True).logits

    def verify(self, block: Tensor) -> Pass:
        if len(self._pending) >= _MOST_PENDING[block.device.type]:
            self._advance(self._pending, with_taps=False, last_only=True)
            self._pending = block[:0]
        self._before, self._on_trial = self._snapshot(), torch.cat([self._pending, block])
        logits, taps = self._advance(self._on_trial, with_taps=True, last_only=False)
        return Pass(logits[-len(block) :], taps[-len(block) :])

    def keep(self, count: int) -> None:
        kept = self._on_trial[: len(self._pending) + count]
        rejected, self._pending = len(self._on_trial) - len(kept), kept[:0]
        if rejected and self._before is None:
            self._cache.crop(-rejected)
        elif rejected:
            self._cache, self._pending = self._before, kept
        self._before = None

    def _advance(self, ids: Tensor, with_taps: bool, last_only: bool) -> Pass:
        taps = self._taps if with_taps else ()
        result, self._cache = self._target.advance(ids, self._cache, taps, last_only=last_only)
        return result

    def _tensor(self, ids: list[int]) -> Tensor:
        return torch.tensor(ids, dtype=torch.long, device=self._target.device)

    def _snapshot(self) -> Any:
        """A copy of the cache, or None if cropping it is exact."""
        layers = getattr(self._cache, "layers", [None])
        plain = [layer for layer in layers if type(layer) is DynamicLayer]
        if len(plain) == len(layers):
            return None
        # Plain layers replace their tensors and never write into them, so those can be shared.
        shared = {id(tensor): tensor for layer in plain for tensor in (layer.keys, layer.values)}
        return copy.deepcopy(self._cache, shared)
