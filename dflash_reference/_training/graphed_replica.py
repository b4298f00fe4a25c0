"""A replica that replays CUDA graphs, for drafters whose kernels run faster than they launch.

A pack takes three kinds of graph: the context's forward, a whole chunk from its masks to its
gradients, and the context's backward. They meet in buffers at fixed addresses.
"""

import functools
import itertools
import math
from typing import Any

import torch
from torch import Tensor, nn

from .._base.heartbeat import beat
from .._concurrency.cuda_graphs import GraphRecorder, free_memory_for_graphs
from .._concurrency.streams import Event, Span
from .._drafters.config import DrafterConfig
from .._drafters.cross_entropy import ROW_MULTIPLE, LinearCrossEntropy
from .._drafters.masks import Blocks
from .._drafters.objective import Chunk, Objective
from .packing import Pack
from .replica import Replica, StepFunctions


class _StaticChunk:
    """A chunk's tensors as views of one buffer, which a single copy fills."""

    def __init__(self, blocks: int, drafts: int, device: torch.device) -> None:
        scored = math.ceil(blocks * drafts / ROW_MULTIPLE) * ROW_MULTIPLE
        sizes = [blocks] * 3 + [scored, scored, scored // 2, scored]
        self._starts = [0, *itertools.accumulate(sizes[:-1])]
        self._buffer = torch.zeros(sum(sizes), dtype=torch.int64, device=device)
        *fields, rows, labels, weights, previous = self._buffer.split(sizes)
        self.chunk = Chunk(Blocks(*fields), rows, labels, weights.view(torch.float32), previous)

    def fill(self, chunk: Chunk) -> None:
        """Copy a chunk from the host. Its padding scores the first anchor, with weight 0."""
        host = torch.empty(self._buffer.shape, dtype=torch.int64, pin_memory=self._buffer.is_cuda)
        array, fields = host.numpy(), map(Tensor.numpy, (*chunk.blocks, *chunk[1:]))
        array[:] = 0  # torch would wake its thread pool for this
        for start, field in zip(self._starts, fields, strict=True):
            array[start:].view(field.dtype)[: len(field)] = field
        self._buffer.copy_(host, non_blocking=True)


class GraphedReplica(Replica):
    """Runs each shape plainly once, which compiles it, then captures it, and then replays it."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        config, rows = self._drafter.config, self._buckets.context_rows[0]
        zeros = self.cross_entropy.frozen.head.new_zeros
        self._taps = zeros(rows, len(config.target_layer_ids) * config.hidden_size)
        self._positions = zeros(rows, dtype=torch.int64)
        self._final: Tensor | None = None
        shape = config.num_key_value_heads, rows, config.head_dim
        self._context = [zeros(shape) for _ in range(2 * len(config.layer_types))]
        self._totals = [zeros(shape, dtype=torch.float32) for _ in self._context]
        sizes = self._buckets.chunk_blocks
        self._chunks = {size: _StaticChunk(size, config.draft_count, self.device) for size in sizes}
        self._recorder = GraphRecorder(self.device)
        # The context's activations outlive the chunks' replays, so they need a pool of their own.
        self._context_pool, self._chunk_pool = (torch.cuda.graph_pool_handle() for _ in range(2))
        self._seen: set[tuple[str, int]] = set()
        self._graphs: dict[tuple[str, int], torch.cuda.CUDAGraph] = {}
        self.note_all_written()  # the first pack must follow these buffers too

    def _run(self, pack: Pack, taps: Tensor, final: Tensor | None) -> Span:
        positions, chunks = pack
        rows, sizes = len(taps), [len(chunk.blocks.anchors) for chunk in chunks]
        shapes = {("forward", rows), *(("chunk", size) for size in sizes)}
        if is_known := shapes <= self._seen:
            self._capture(rows, sizes)
        self._seen |= shapes

        # Following only its own work, it runs beside the kernels of the card's other threads.
        with self._recorder.on_own_stream(self.last_written):
            self._uploads.join()
            start = Event(self.device)
            for arrival in set(self.arrivals.values()):
                arrival.wait(self.device)
            self.arrivals.clear()
            self._taps[:rows] = taps
            pinned = positions.pin_memory() if taps.is_cuda else positions
            self._positions[:rows].copy_(pinned, non_blocking=True)
            if final is not None:
                if self._final is None:
                    self._final = final.new_zeros(len(self._taps), final.shape[1])
                self._final[:rows] = final
            if is_known:
                self._graphs["forward", rows].replay()
                for chunk, size in zip(chunks, sizes, strict=True):
                    self._throttle.wait()
                    self._chunks[size].fill(chunk)
                    self._graphs["chunk", size].replay()
                self._graphs["backward", rows].replay()
            else:
                context = self._fill_context(rows)
                for chunk, size in zip(chunks, sizes, strict=True):
                    self._chunks[size].fill(chunk)
                    self._add_static_chunk(size)
                self._context_backward(context, self._totals)
            return Span(start, self.note_all_written())

    def _capture(self, rows: int, sizes: list[int]) -> None:
        capture, graphs = self._recorder.capture, self._graphs
        if not graphs:
            free_memory_for_graphs()
        if ("forward", rows) not in graphs:
            forward = functools.partial(self._fill_context, rows)
            graphs["forward", rows], context = capture(forward, self._context_pool)
            backward = functools.partial(self._context_backward, context, self._totals)
            graphs["backward", rows], _ = capture(backward, self._context_pool)
        for size in sizes:
            if ("chunk", size) not in graphs:
                work = functools.partial(self._add_static_chunk, size)
                graphs["chunk", size], _ = capture(work, self._chunk_pool)

    def _fill_context(self, rows: int) -> list[Tensor]:
        context = self._context_forward(self._taps[:rows], self._positions[:rows])
        torch._foreach_copy_(self._context, [part.detach() for part in context])
        torch._foreach_zero_(self._totals)
        return context

    def _add_static_chunk(self, size: int) -> None:
        self._add_chunk(self._chunks[size].chunk, self._context, self._totals, self._final)

    # A graph cannot hold events, so `_run` waits and notes once for the whole pack.
    def _before_running(self, modules: list[nn.Module]) -> None:
        beat()

    def _note_written(self, names: list[str]) -> None:
        pass

    def in_groups(self, names: list[str]) -> list[list[str]]:
        return [names]


def make_replica(
    config: DrafterConfig,
    weights: dict[str, Tensor],
    objective: Objective,
    cross_entropy: LinearCrossEntropy,
    functions: StepFunctions,
    *others: Any,
) -> Replica:
    kind = GraphedReplica if functions.cuda_graphs else Replica
    return kind(config, weights, objective, cross_entropy, functions, *others)
