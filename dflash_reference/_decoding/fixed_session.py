"""The target's side of decoding, in steps that a GPU can replay. For dense Llamas and Qwens."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from .._target import Pass, Target
from .fixed_cache import FixedCache, attend_in_groups

_ATTENTION = "over_fixed_cache"


class FixedSession:
    """A `Session` whose attention function keeps the cache, in place of transformers."""

    def __init__(self, target: Target, taps: Sequence[int], block_size: int) -> None:
        self._target, self._taps, self._block_size = target.twin(), taps, block_size
        transformers.AttentionInterface.register(_ATTENTION, _attend)
        self._target.model.set_attn_implementation(_ATTENTION)
        config, attention = target.info.config, target.layers[0].self_attn
        self._cache: FixedCache[Pass] = FixedCache(
            config.num_hidden_layers,
            config.num_key_value_heads,
            attention.head_dim,
            target.ends.embedding,
            graphs=True,
        )
        self._length = 0

    def start(self, prompt: list[int], with_taps: bool) -> Pass:
        self._length, ids = len(prompt), torch.tensor(prompt, device=self._target.device)
        positions = torch.arange(len(ids), device=ids.device)
        return self._forward(with_taps, self._cache.rows(len(ids)), ids, positions, is_prompt=True)

    def step(self, token: int) -> Tensor:
        logits = self._run(torch.full((1,), token, device=self._target.device), False).logits
        self.keep(1)
        return logits

    def verify(self, block: Tensor) -> Pass:
        # An answer's last block may be short, and is not worth a graph of its own.
        logits, taps = self._run(F.pad(block, (0, self._block_size - len(block))), True)
        return Pass(logits[: len(block)], taps[: len(block)])

    def keep(self, count: int) -> None:
        self._length += count

    def _run(self, ids: Tensor, with_taps: bool) -> Pass:
        end = self._length + len(ids)
        positions = torch.arange(self._length, end, device=ids.device)
        return self._cache.run(functools.partial(self._forward, with_taps), end, ids, positions)

    def _forward(
        self, with_taps: bool, rows: Tensor, ids: Tensor, positions: Tensor, is_prompt: bool = False
    ) -> Pass:
        bias = None
        if not is_prompt:
            is_later = torch.arange(rows.shape[3], device=ids.device) > positions[:, None]
            bias = rows.new_zeros(is_later.shape).masked_fill_(is_later, -torch.inf)
        result, _ = self._target.advance(
            ids,
            None,
            self._taps if with_taps else (),
            last_only=is_prompt,
            use_cache=False,
            position_ids=positions[None],
            fixed_cache=(rows, positions, bias),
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
    fixed_cache: tuple[Tensor, Tensor, Tensor | None],
    **_others: object,
) -> tuple[Tensor, None]:
    """From [1, heads, rows, head_dim] to [1, rows, heads, head_dim]."""
    rows, positions, bias = fixed_cache
    own = rows[module.layer_idx].index_copy_(2, positions, torch.cat([key, value]))
    return attend_in_groups(query, own[:1], own[1:], bias, scaling).transpose(1, 2), None
