"""The target's side of decoding: its KV cache, and rolling back rejected drafts."""

import copy
import functools
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from .._target.model import Pass, Target
from .kv_cache import KeyRanges, StaticKVCache, with_external_cache
from .layer_ops import LayerOps, triton_ops
from .probes import CacheUse, cache_use
from .static_layers import replace_layers

# Accepted tokens that may ride along with each block. On a GPU, more rows cost next to nothing.
_MAX_PENDING = {"cpu": 8, "cuda": 48}
_REPLAYED_PROMPT = 256  # tokens. Launching a shorter prompt's kernels takes longer than they run.


class TargetRunner(Protocol):
    """Runs the target on one prompt at a time. A result is valid until the next call."""

    def start(self, prompt: list[int], with_taps: bool) -> Pass:
        """Prefill a new prompt. Only the last token's logits are returned."""

    def step(self, token: Tensor) -> Tensor:
        """Append a token, [1], and return its logits."""

    def verify(self, block: Tensor) -> Pass:
        """Run a block of drafts. `keep` must follow."""

    def keep(self, count: int) -> None:
        """Append the block's first `count` tokens, and drop the others."""


class DynamicRunner:
    """A `TargetRunner` for any target, with the cache that transformers gives it.

    A recurrent state has absorbed the rejected drafts, and a sliding window has dropped rows for
    them. Cropping either is wrong, at times in silence. So such a cache is restored from a copy,
    and the accepted tokens run again in front of the next block, which spares a pass.

    Where the cache gives wrong results, tokens run one by one, or the whole text runs again.
    """

    def __init__(self, target: Target, taps: Sequence[int]) -> None:
        self._target, self._taps = target, taps
        self._use = cache_use(target)
        self._cache: Any = None
        self._cached = self._tensor([])  # the tokens in it
        self._before: Any = None
        self._pending = self._unverified = self._tensor([])  # what the cache lacks, and may lose

    def start(self, prompt: list[int], with_taps: bool) -> Pass:
        self._cache = None
        self._cached = self._pending = self._tensor([])
        return self._advance(self._tensor(prompt), with_taps, last_only=True)

    def step(self, token: Tensor) -> Tensor:
        return self._advance(token, with_taps=False, last_only=True).logits

    def verify(self, block: Tensor) -> Pass:
        if len(self._pending) >= _MAX_PENDING[block.device.type]:
            self._advance(self._pending, with_taps=False, last_only=True)
            self._pending = block[:0]
        self._unverified = torch.cat([self._pending, block])
        self._before = self._snapshot()
        logits, taps = self._advance(self._unverified, with_taps=True, last_only=False)
        return Pass(logits[-len(block) :], taps[-len(block) :])

    def keep(self, count: int) -> None:
        kept = self._unverified[: len(self._pending) + count]
        rejected, self._pending = len(self._unverified) - len(kept), kept[:0]
        if rejected and self._before is None:
            self._cache.crop(-rejected)
            self._cached = self._cached[:-rejected]
        elif rejected:
            (self._cache, self._cached), self._pending = self._before, kept
        self._before = None

    def _advance(self, ids: Tensor, with_taps: bool, last_only: bool) -> Pass:
        is_stale = self._crosses_rope_switch(len(ids))
        if len(self._cached) and len(ids) > 1 and (is_stale or self._use is CacheUse.TOKENS):
            passes = [self._advance(token, with_taps, last_only) for token in ids.split(1)]
            logits, tapped = map(torch.cat, zip(*passes, strict=True))
            return Pass(logits[-1:] if last_only else logits, tapped)

        positions = self._target.positions(len(self._cached), len(ids))
        taps, self._cached = self._taps if with_taps else (), torch.cat([self._cached, ids])
        advance = functools.partial(self._target.advance, taps=taps, last_only=last_only)
        if self._use is CacheUse.NONE:
            result, _ = advance(self._cached, None, use_cache=False)
        elif is_stale:
            result, self._cache = advance(self._cached, None)
        else:
            result, self._cache = advance(ids, self._cache, **positions)
        return Pass(result.logits[-len(ids) :], result.taps[-len(ids) :])

    def _crosses_rope_switch(self, count: int) -> bool:
        switch = self._target.info.rope_switch
        return switch is not None and len(self._cached) <= switch < len(self._cached) + count

    def _tensor(self, ids: list[int]) -> Tensor:
        return torch.tensor(ids, dtype=torch.long, device=self._target.device)

    def _snapshot(self) -> Any:
        """Copy the cache and its tokens for a rollback, or return None if cropping it is exact."""
        layers = getattr(self._cache, "layers", [])
        # transformers 5.17 cannot crop a layer that was never used.
        plain = [each for each in layers if type(each) is DynamicLayer and each.keys is not None]
        is_plain = type(self._cache) is DynamicCache and len(plain) == len(layers)
        if is_plain and not self._crosses_rope_switch(len(self._unverified)):
            return None
        # Plain layers replace their tensors and never write into them, so those can be shared.
        shared = {id(tensor): tensor for layer in plain for tensor in (layer.keys, layer.values)}
        return copy.deepcopy(self._cache, shared), self._cached


class StaticRunner:
    """A `TargetRunner` with a static KV cache and CUDA graphs, for a target that `can_replay`."""

    def __init__(self, target: Target, taps: Sequence[int], block_size: int) -> None:
        self._target, self._taps, self._block_size = with_external_cache(target), taps, block_size
        on_gpu = target.device.type == "cuda"
        ops = triton_ops() if on_gpu else LayerOps()
        self._recurrent = replace_layers(self._target, block_size, ops)
        attention = [layer.self_attn for layer in target.layers if hasattr(layer, "self_attn")]
        self._cache_layers = {module.layer_idx: index for index, module in enumerate(attention)}
        shape = len(attention), target.info.config.num_key_value_heads, attention[0].head_dim
        self._cache = StaticKVCache(*shape, target.embed_and_head.embedding, use_graphs=on_gpu)
        self._replays_prompts = not (self._recurrent or target.has_experts)  # which only blocks fit
        self._length = 0

    def start(self, prompt: list[int], with_taps: bool) -> Pass:
        self._length, count = 0, len(prompt)
        ids = torch.tensor(prompt, device=self._target.device)
        if self._replays_prompts and count <= _REPLAYED_PROMPT:
            logits, taps = self._run("prompt", ids, _REPLAYED_PROMPT, with_taps=True)
            result = Pass(logits[count - 1 : count], taps[:count])
        else:
            self._cache.reserve(count)
            result = self._forward(ids, 0, with_taps=with_taps, is_prompt=True)
        self._length = count
        return result

    def step(self, token: Tensor) -> Tensor:
        logits = self._run("plain", token, 1, with_taps=False).logits
        self.keep(1)
        return logits

    def verify(self, block: Tensor) -> Pass:
        logits, taps = self._run("block", block, self._block_size, with_taps=True)
        return Pass(logits[: len(block)], taps[: len(block)])

    def keep(self, count: int) -> None:
        self._length += count
        if self._recurrent:
            self._recurrent.keep(count)

    def _run(self, name: str, ids: Tensor, size: int, with_taps: bool) -> Pass:
        self._cache.reserve(self._length + size)
        forward = functools.partial(self._forward, with_taps=with_taps, is_prompt=False)
        return self._cache.run(name, forward, size, ids, self._length)

    def _forward(self, ids: Tensor, start: Tensor | int, with_taps: bool, is_prompt: bool) -> Pass:
        """Repeating a pass changes nothing, as the warm-up before a capture needs."""
        positions = start + torch.arange(len(ids), device=ids.device)

        @functools.cache
        def ranges(window: int | None) -> KeyRanges:
            end = positions + 1
            first = (end - window).clamp(min=0) if window else torch.zeros_like(end)
            return KeyRanges(positions, first, end)

        def attend(layer: int, *inputs: Any, window: int | None = None) -> Tensor:
            return self._cache.attend(ranges(window), self._cache_layers[layer], *inputs)

        options = {"use_cache": False, "position_ids": positions[None], "attend": attend}
        # A config that asks for the routers' logits would have their training loss computed.
        options |= {"is_prompt": is_prompt, "output_router_logits": False}
        taps = self._taps if with_taps else ()
        return self._target.advance(ids, None, taps, last_only=is_prompt, **options)[0]
