"""Captures CUDA graphs beside other threads' work."""

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .streams import Event

Output = TypeVar("Output")

_CAPTURING = threading.Lock()  # torch allows one capture at a time in a process


def free_memory_for_graphs() -> None:
    """Call this before a thread's first capture."""
    gc.collect()  # destroying an earlier run's graphs would break a capture
    torch.cuda.empty_cache()  # a graph's pool cannot use what plain runs have left


class GraphRecorder:
    """Owns the stream that one thread captures on. Graphs may be replayed on any stream.

    torch deals out 32 streams in turn, so recorders that work side by side must be made together.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)

    @contextlib.contextmanager
    def on_own_stream(self, after: Event | None = None) -> Iterator[None]:
        """Run work here once before it is captured: libraries set themselves up for each stream.

        It follows `after`, or else all of the caller's work. The caller's later work follows it.
        """
        caller, after = torch.cuda.current_stream(self._device), after or Event(self._device)
        # Backward must stay in this thread, which is the one that captures.
        with torch.cuda.stream(self._stream), torch.autograd.set_multithreading_enabled(False):
            after.wait(self._device)
            yield
        caller.wait_stream(self._stream)

    def capture(
        self, work: Callable[[], Output], pool: Any = None
    ) -> tuple[torch.cuda.CUDAGraph, Output]:
        """Record `work` without running it. Unlike `torch.cuda.graph`, this waits for nothing."""
        graph = torch.cuda.CUDAGraph()
        with _CAPTURING, self.on_own_stream():
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                output = work()
            finally:
                graph.capture_end()
        return graph, output


class RepeatedCall:
    """Runs `work` on its first call, and replays it on later ones, into the same output."""

    def __init__(self, work: Callable[[], Tensor], recorder: GraphRecorder) -> None:
        self._work, self._recorder, self._has_run = work, recorder, False
        self._captured: tuple[torch.cuda.CUDAGraph, Tensor] | None = None

    def __call__(self) -> Tensor:
        if not self._has_run:
            self._has_run = True
            return self._work()
        self._captured = self._captured or self._recorder.capture(self._work)
        graph, output = self._captured
        graph.replay()
        return output


class CapturedCall(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]  # to fill before a replay
    output: Any


def capture_call(function: Callable[..., object], inputs: list[Tensor]) -> CapturedCall:
    """Run `function` once, and then capture it."""
    recorder = GraphRecorder(inputs[0].device)
    with recorder.on_own_stream():
        function(*inputs)
    graph, output = recorder.capture(lambda: function(*inputs))
    return CapturedCall(graph, inputs, output)
