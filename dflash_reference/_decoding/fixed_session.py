"""The target's side of decoding, in steps that a GPU can replay. For dense Llamas and Qwens."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._target import Pass, Target
from .fixed_cache import FixedCache, Runs

_ATTENTION = "over_fixed_cache"


class FixedSession:
    """A `Session` whose attention function keeps the cache, in place of transformers."""

    def __init__(self, target: Target, taps: Sequence[int], block_size: int) -> None:
        self._target, self._taps, self._block_size = target.twin(), taps, block_size
        self._target.use_attention(_ATTENTION, _attend)
        for module in self._target.model.modules():
            if type(module).__name__.endswith("RMSNorm"):  # one kernel in place of seven
                module.forward = functools.partial(
                    F.rms_norm,
                    normalized_shape=module.weight.shape,
                    weight=module.weight,
                    eps=module.variance_epsilon,
                )
        self._cache = FixedCache(
            len(target.layers),
            target.info.config.num_key_value_heads,
            target.layers[0].self_attn.head_dim,
            target.ends.embedding,
            replays=target.device.type == "cuda",
        )
        self._length = 0

    def start(self, prompt: list[int], with_taps: bool) -> Pass:
        self._length, ids = len(prompt), torch.tensor(prompt, device=self._target.device)
        self._cache.reserve(len(prompt))
        return self._forward(ids, 0, with_taps=with_taps, last_only=True)

    def step(self, token: int) -> Tensor:
        logits = self._run("plain", token, 1, with_taps=False).logits
        self.keep(1)
        return logits

    def verify(self, block: Tensor) -> Pass:
        logits, taps = self._run("block", block, self._block_size, with_taps=True)
        return Pass(logits[: len(block)], taps[: len(block)])

    def keep(self, count: int) -> None:
        self._length += count

    def _run(self, name: str, ids: Tensor | int, size: int, with_taps: bool) -> Pass:
        self._cache.reserve(self._length + size)
        forward = functools.partial(self._forward, with_taps=with_taps, last_only=False)
        return self._cache.run(name, forward, size, ids, self._length)

    def _forward(self, ids: Tensor, start: Tensor | int, with_taps: bool, last_only: bool) -> Pass:
        positions = start + torch.arange(len(ids), device=ids.device)
        result, _ = self._target.advance(
            ids,
            None,
            self._taps if with_taps else (),
            last_only=last_only,
            use_cache=False,
            position_ids=positions[None],
            fixed_cache=self._cache,
            runs=Runs(positions, torch.zeros_like(positions), positions + 1),
        )
        return result


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _mask: None,
    *,
    scaling: float,
    fixed_cache: FixedCache,
    runs: Runs,
    **_others: object,
) -> tuple[Tensor, None]:
    return fixed_cache.attend(module.layer_idx, query, key, value, runs, scaling)[None], None
