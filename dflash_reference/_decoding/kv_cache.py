"""A static KV cache, and the CUDA graphs that read it.

Launching a decoding step's kernels takes far longer than running them, so steps are replayed.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from .._concurrency.cuda_graphs import CapturedCall, capture_call
from .._target.model import Target

_LEAST_CAPACITY = 1024

Output = TypeVar("Output")


class KeyRanges(NamedTuple):
    """Each row's cache position, and the half-open range of keys that it sees. All are [rows]."""

    positions: Tensor
    first: Tensor
    end: Tensor


class StaticKVCache:
    """Keys and values at fixed addresses. Stale entries are masked, so a rollback is free."""

    def __init__(
        self, layers: int, heads: int, head_dim: int, like: Tensor, use_graphs: bool
    ) -> None:
        self.rows = like.new_zeros(layers, 2, heads, 0, head_dim)  # keys, then values
        self._use_graphs, self._used = use_graphs, 0
        self._graphs: dict[str, CapturedCall] = {}

    def reserve(self, count: int) -> None:
        """Make room for the `count` rows that the next step uses."""
        self._used, capacity = count, self.rows.shape[3]
        if count > capacity:
            self._graphs.clear()
            wanted = max(count + count // 2, _LEAST_CAPACITY)
            self.rows = F.pad(self.rows, (0, 0, 0, wanted - capacity))

    def attend(
        self, ranges: KeyRanges, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        """Store keys and values, and attend: [1, heads, rows, head_dim] to [1, rows, heads, _]."""
        positions, first, end = ranges
        cache = self.rows[layer].index_copy_(2, positions, torch.cat([key, value]))
        if not self._use_graphs:
            return attend_to_ranges(query[0], cache[:, :, : self._used], first, end, scale)[None]
        from .split_attention import split_attention

        return split_attention(query[0], cache, first, end, scale)[None]

    def run(
        self, name: str, step: Callable[..., Output], size: int, *inputs: Tensor | int
    ) -> Output:
        """Call `step`, with each number as a tensor of shape [1].

        In a replay, tensors have `size` rows, with stale ones after the given ones, and the output
        lasts until the next replay of that name.
        """
        if not self._use_graphs:
            tensors = [self._to_static(x, 1) if isinstance(x, int) else x for x in inputs]
            return step(*tensors)
        if name not in self._graphs:
            self._graphs[name] = capture_call(step, [self._to_static(x, size) for x in inputs])
        graph, static_inputs, output = self._graphs[name]
        for static, given in zip(static_inputs, inputs, strict=True):
            if isinstance(given, Tensor):
                static[: len(given)] = given
            else:
                static.fill_(given)
        graph.replay()
        return cast(Output, output)

    def _to_static(self, given: Tensor | int, size: int) -> Tensor:
        if isinstance(given, Tensor):
            return torch.cat([given, given.new_zeros(size - len(given), *given.shape[1:])])
        return torch.full((1,), given, device=self.rows.device)


def with_external_cache(target: Target) -> Target:
    """Copy a target, so that its layers call the `attend` that each forward pass is given.

    `attend(layer, query, key, value, scale)` keeps the KV cache, in place of transformers. A layer
    with a sliding window also passes `window`.
    """

    def delegate(module: Any, *inputs: Tensor, scaling: float, **given: Any) -> tuple[Tensor, None]:
        query, key, value, _mask = inputs
        sliding = {"window": window} if (window := given.get("sliding_window")) else {}
        return given["attend"](module.layer_idx, query, key, value, scaling, **sliding), None

    copy = target.shallow_copy()
    copy.use_attention("external_kv_cache", delegate)
    return copy


def attend_to_ranges(
    query: Tensor, cache: Tensor, first: Tensor, end: Tensor, scale: float
) -> Tensor:
    """Attend from `query`, [heads, rows, head_dim], to `cache`, [2, key heads, keys, head_dim]."""
    keys = torch.arange(cache.shape[2], device=cache.device)
    mask = (keys >= first[:, None]) & (keys < end[:, None])
    mixed = F.scaled_dot_product_attention(
        query[None], cache[:1], cache[1:], mask, scale=scale, enable_gqa=True
    )
    return mixed[0].transpose(0, 1)
