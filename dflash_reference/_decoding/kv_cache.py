"""Keys and values at fixed addresses, and the CUDA graphs that read them.

Launching a decoding step's kernels takes far longer than running them, so steps are replayed.
"""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

_LEAST_CAPACITY = 1024
_CAPTURING = threading.Lock()  # torch allows one capture at a time in a process

Output = TypeVar("Output")


class KeyRanges(NamedTuple):
    """Each row's place in the cache, and the half-open run of keys that it sees. All are [rows]."""

    positions: Tensor
    first: Tensor
    end: Tensor


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Any


class StaticKVCache:
    """Past the caller's length are leftovers that no run includes. So a rollback is free."""

    def __init__(
        self, layers: int, heads: int, head_dim: int, like: Tensor, use_graphs: bool
    ) -> None:
        self.rows = like.new_zeros(layers, 2, heads, 0, head_dim)  # keys, then values
        self._use_graphs, self._used = use_graphs, 0
        self._graphs: dict[str, _Graph] = {}

    def reserve(self, count: int) -> None:
        """The next step uses the first `count` rows."""
        self._used, capacity = count, self.rows.shape[3]
        if count > capacity:
            self._graphs.clear()
            wanted = max(count + count // 2, _LEAST_CAPACITY)
            self.rows = F.pad(self.rows, (0, 0, 0, wanted - capacity))

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, ranges: KeyRanges, scale: float
    ) -> Tensor:
        """Store the keys and values. From [1, heads, rows, head_dim] to [rows, heads, head_dim]."""
        own = self.rows[layer].index_copy_(2, ranges.positions, torch.cat([key, value]))
        if not self._use_graphs:
            return attend_to_ranges(
                query[0], own[:, :, : self._used], ranges.first, ranges.end, scale
            )
        from .split_attention import split_attention

        return split_attention(query[0], own, ranges.first, ranges.end, scale)

    def run(
        self, name: str, step: Callable[..., Output], size: int, *inputs: Tensor | int
    ) -> Output:
        """Call `step`, with each number as a tensor of shape [1].

        In a replay, tensors have `size` rows, with leftovers after the given ones, and the output
        lasts until the next replay of that name.
        """
        if not self._use_graphs:
            return step(
                *(each if isinstance(each, Tensor) else self._fixed(each, 1) for each in inputs)
            )
        if name not in self._graphs:
            self._graphs[name] = _record(step, [self._fixed(each, size) for each in inputs])
        graph = self._graphs[name]
        for fixed, given in zip(graph.inputs, inputs, strict=True):
            if isinstance(given, Tensor):
                fixed[: len(given)] = given
            else:
                fixed.fill_(given)
        graph.graph.replay()
        output: Output = graph.output
        return output

    def _fixed(self, given: Tensor | int, size: int) -> Tensor:
        if isinstance(given, Tensor):
            return torch.cat([given, given.new_zeros(size - len(given), *given.shape[1:])])
        return torch.full((1,), given, device=self.rows.device)


def attend_to_ranges(
    query: Tensor, cache: Tensor, first: Tensor, end: Tensor, scale: float
) -> Tensor:
    """`query` is [heads, rows, head_dim], and `cache` [2, key heads, keys, head_dim]."""
    keys = torch.arange(cache.shape[2], device=cache.device)
    sees = (keys >= first[:, None]) & (keys < end[:, None])
    mixed = F.scaled_dot_product_attention(
        query[None], cache[:1], cache[1:], sees, scale=scale, enable_gqa=True
    )
    return mixed[0].transpose(0, 1)


def _record(step: Callable[..., object], inputs: list[Tensor]) -> _Graph:
    """Unlike `torch.cuda.graph`, this does not wait for other threads' work on the device."""
    device, graph = inputs[0].device, torch.cuda.CUDAGraph()
    caller, stream = torch.cuda.current_stream(device), torch.cuda.Stream(device)
    stream.wait_stream(caller)
    with _CAPTURING, torch.cuda.stream(stream):
        step(*inputs)  # libraries set themselves up on a first call
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            output = step(*inputs)
        finally:
            graph.capture_end()
        caller.wait_stream(stream)
    return _Graph(graph, inputs, output)
