"""The target's pass for training as CUDA graphs, one for each shape bucket."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._concurrency.cuda_graphs import GraphRecorder, free_memory_for_graphs
from .._concurrency.streams import LaunchThrottle
from .model import Target
from .taps import FLA_CHUNK, Arrays, Document, TapReader, has_flash_attention, packed_inputs

_ROW_MULTIPLE, _MOST_BUCKETS = 256, 64


class PassLimits(NamedTuple):
    tokens: int
    document_tokens: int
    documents: int  # more than these take another replay


def can_graph_passes(target: Target) -> bool:
    """Whether a dense target launches the same kernels for any documents."""
    packs = target.is_plain and target.info.can_pack(target.device)
    return packs and has_flash_attention(target.device, target.placement.dtype)


class GraphedTapReader(TapReader):
    """Runs each shape plainly once, which tunes kernels, then captures it, and then replays it.

    One more document pads a pass to its bucket, and empty ones to a fixed number of documents.
    """

    def __init__(self, *arguments: Any, limits: PassLimits) -> None:
        super().__init__(*arguments)
        self._limits = limits
        self._multiple = _round_up(limits.tokens, _ROW_MULTIPLE * _MOST_BUCKETS) // _MOST_BUCKETS
        self._recorder, self._pool = GraphRecorder(self.device), torch.cuda.graph_pool_handle()
        self._replays, self._is_capturing = LaunchThrottle(self.device, lead=2), False
        self._inputs: dict[int, dict[str, Tensor]] = {}  # by bucket, as is the next
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        self._outputs: list[Tensor] = []  # which all buckets share

    def _run(self, documents: Sequence[Document]) -> list[Tensor]:
        if len(documents) > (most := self._limits.documents):
            parts = [self._run(documents[at : at + most]) for at in range(0, len(documents), most)]
            return list(map(torch.cat, zip(*parts, strict=True)))
        tokens = sum(map(len, documents))
        rows = _round_up(tokens, self._multiple)
        with self._recorder.on_own_stream():
            inputs = self._upload(_padded_inputs(documents, rows, most))
            if rows in self._inputs:
                self._capture(rows)
                torch._foreach_copy_(list(self._inputs[rows].values()), list(inputs.values()))
                self._graphs[rows].replay()
                self._replays.wait()
            else:
                self._inputs[rows] = inputs
                self._fill_outputs(rows)
        return [output[:tokens].clone() for output in self._outputs]

    @torch.inference_mode(False)  # a capture makes tensors that all threads' replays write to
    def _capture(self, rows: int) -> None:
        if not self._graphs:
            free_memory_for_graphs()
        for size in (max(self._inputs), rows):  # the others then fit into the largest one's memory
            if size not in self._graphs:
                torch.cuda.empty_cache()  # during a capture, no thread can reclaim cached memory
                self._is_capturing = True
                work = functools.partial(self._fill_outputs, size)
                self._graphs[size], _ = self._recorder.capture(work, self._pool)
                self._is_capturing = False

    @torch.inference_mode()
    def _fill_outputs(self, rows: int) -> None:
        # New objects: fla caches by identity, and a graph must not hold what another pass derived.
        inputs = {name: each[:] for name, each in self._inputs[rows].items()}
        # Flash attention reads only the longest length, and a bound on it serves.
        states = self._forward(inputs, [self._limits.document_tokens, self._multiple])
        if not self._outputs:
            most = _round_up(self._limits.tokens, self._multiple)
            self._outputs = [each.new_empty(most, each.shape[1]) for each in states]
        torch._foreach_copy_([output[:rows] for output in self._outputs], states)

    def _between_layers(self) -> None:
        if not self._is_capturing:  # a graph cannot hold events
            super()._between_layers()


def _round_up(count: int, multiple: int) -> int:
    return math.ceil(count / multiple) * multiple


def _padded_inputs(documents: Sequence[Document], rows: int, most: int) -> Arrays:
    """Pack up to `most` documents into arrays whose shapes depend only on `rows` and `most`."""
    padding = np.zeros(rows - sum(map(len, documents)), np.int32)
    arrays = packed_inputs([*documents, padding, *[padding[:0]] * (most + 1 - len(documents))])
    # Spare chunks belong to the last document, which is always empty, so they write nothing.
    chunks = np.full((rows // FLA_CHUNK + most + 1, 2), (most + 1, 0), np.int32)
    chunks[: len(arrays["chunk_indices"])] = arrays["chunk_indices"]
    return arrays | {"chunk_indices": chunks}
