"""Keys and values at fixed addresses, and the CUDA graphs that read them.

Launching a decoding step's kernels takes far longer than running them, so steps are replayed.
"""

import threading
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

_LEAST_SPAN = 512
_CAPTURING = threading.Lock()  # torch allows one capture at a time in a process

Output = TypeVar("Output")


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: object


class FixedCache(Generic[Output]):
    """Rows past the caller's length hold leftovers, which it must mask. So a rollback is free."""

    def __init__(self, layers: int, heads: int, head_dim: int, like: Tensor, graphs: bool) -> None:
        self._rows = like.new_zeros(layers, 2, heads, 0, head_dim)
        self.replays = graphs and like.is_cuda
        self._recordings: dict[tuple[int, int], _Recording] = {}

    def rows(self, count: int) -> Tensor:
        """The first `count`, as [layers, keys and values, heads, count, head_dim]."""
        if (missing := _span(count) - self._rows.shape[3]) > 0:
            self._recordings.clear()
            self._rows = F.pad(self._rows, (0, 0, 0, missing))
        return self._rows[:, :, :, :count]

    def run(self, step: Callable[..., Output], count: int, *inputs: Tensor) -> Output:
        """Call `step` with at least `count` rows, and `inputs`. Its output lasts until the next."""
        if not self.replays:
            return step(self.rows(count), *inputs)
        key = _span(count), len(inputs[0])
        if key not in self._recordings:
            self._recordings[key] = _record(step, self.rows(_span(count)), inputs)
        graph, fixed_inputs, output = self._recordings[key]
        for fixed, given in zip(fixed_inputs, inputs, strict=True):
            fixed.copy_(given)
        graph.replay()
        return output  # type: ignore[return-value]


def attend_in_groups(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None = None
) -> Tensor:
    """Attention over [1, heads, rows, head_dim], which is causal if there is no mask.

    Key heads act as the batch: with a mask, `enable_gqa` may rule the fused kernels out.
    """
    groups = query[0].unflatten(0, (key.shape[1], -1))
    key, value = (each[0, :, None].expand(-1, groups.shape[1], -1, -1) for each in (key, value))
    mixed = F.scaled_dot_product_attention(
        groups, key, value, mask, is_causal=mask is None, scale=scale
    )
    return mixed.permute(2, 0, 1, 3).flatten(1, 2).transpose(0, 1)[None]


def _span(count: int) -> int:
    return max(1 << (count - 1).bit_length(), _LEAST_SPAN)


def _record(step: Callable[..., object], rows: Tensor, inputs: tuple[Tensor, ...]) -> _Recording:
    """Unlike `torch.cuda.graph`, this leaves other threads' work on the device alone."""
    inputs_copy, graph = list(map(torch.clone, inputs)), torch.cuda.CUDAGraph()
    caller, stream = torch.cuda.current_stream(rows.device), torch.cuda.Stream(rows.device)
    stream.wait_stream(caller)
    with _CAPTURING, torch.cuda.stream(stream):
        step(rows, *inputs_copy)  # libraries set themselves up on a first call
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            output = step(rows, *inputs_copy)
        finally:
            graph.capture_end()
    caller.wait_stream(stream)
    return _Recording(graph, inputs_copy, output)
