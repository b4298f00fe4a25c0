"""Keys and values at fixed addresses, and the CUDA graphs that read them.

Launching a decoding step's kernels takes far longer than running them, so steps are replayed.
"""

import threading
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

_LEAST_CAPACITY = 1024
_CAPTURING = threading.Lock()  # torch allows one capture at a time in a process

Output = TypeVar("Output")


class Runs(NamedTuple):
    """Each row's place in the cache, and the half-open run of keys that it sees. All are [rows]."""

    positions: Tensor
    first: Tensor
    end: Tensor


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: object


class FixedCache(Generic[Output]):
    """Past the caller's length are leftovers that no run includes. So a rollback is free."""

    def __init__(self, layers: int, heads: int, head_dim: int, like: Tensor, replays: bool) -> None:
        self.rows = like.new_zeros(layers, 2, heads, 0, head_dim)  # keys, then values
        self._replays, self._used = replays, 0
        self._recordings: dict[int, _Recording] = {}

    def reserve(self, count: int) -> None:
        """The next step uses the first `count` rows."""
        self._used, capacity = count, self.rows.shape[3]
        if count > capacity:
            self._recordings.clear()
            wanted = max(count + count // 2, _LEAST_CAPACITY)
            self.rows = F.pad(self.rows, (0, 0, 0, wanted - capacity))

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, runs: Runs, scale: float
    ) -> Tensor:
        """Store the keys and values. From [1, heads, rows, head_dim] to [rows, heads, head_dim]."""
        own = self.rows[layer].index_copy_(2, runs.positions, torch.cat([key, value]))
        if not self._replays:
            return attend_to_runs(query[0], own[:, :, : self._used], runs.first, runs.end, scale)
        from .split_attention import split_attention

        return split_attention(query[0], own, runs.first, runs.end, scale)

    def run(self, step: Callable[..., Output], size: int, rows: Tensor, *numbers: int) -> Output:
        """Call `step` with up to `size` rows, and each number as a tensor of shape [1].

        A replay has leftovers after the given rows, and its output lasts until the next.
        """
        recording = self._recordings.get(size)
        if recording is None:
            tensors = [torch.full((1,), number, device=rows.device) for number in numbers]
            if not self._replays:
                return step(rows, *tensors)
            padded = torch.cat([rows, rows.new_zeros(size - len(rows), *rows.shape[1:])])
            recording = self._recordings[size] = _record(step, [padded, *tensors])
        recording.inputs[0][: len(rows)] = rows
        for fixed, number in zip(recording.inputs[1:], numbers, strict=True):
            fixed.fill_(number)
        recording.graph.replay()
        return recording.output  # type: ignore[return-value]


def attend_to_runs(
    query: Tensor, cache: Tensor, first: Tensor, end: Tensor, scale: float
) -> Tensor:
    """`query` is [heads, rows, head_dim], and `cache` [2, key heads, keys, head_dim]."""
    keys = torch.arange(cache.shape[2], device=cache.device)
    sees = (keys >= first[:, None]) & (keys < end[:, None])
    mixed = F.scaled_dot_product_attention(
        query[None], cache[:1], cache[1:], sees, scale=scale, enable_gqa=True
    )
    return mixed[0].transpose(0, 1)


def _record(step: Callable[..., object], inputs: list[Tensor]) -> _Recording:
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
    return _Recording(graph, inputs, output)
