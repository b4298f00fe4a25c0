"""Order and timing of work on a device, without ever waiting for it to run dry.

Threads compute on their device's default stream, but for a replica's CUDA graphs. On a CPU, work is
done when its call returns.
"""

import collections
import contextlib
import time
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.heartbeat import beat

# Torch rounds pinned memory up to powers of two, and keeps each size's peak for good. Pieces of one
# size serve samples of any length.
_PIECE_BYTES = 2**24


def in_pieces(matrix: Tensor) -> tuple[Tensor, ...]:
    if matrix.nbytes <= _PIECE_BYTES:
        return (matrix,)
    return matrix.split(max(_PIECE_BYTES // matrix[0].nbytes, 1))  # type: ignore[no-any-return]


class Event:
    """A CUDA event on a device's current stream, or on a CPU the present time."""

    def __init__(self, device: torch.device) -> None:
        self._time, self._event = time.perf_counter(), None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True, blocking=True)
            self._event.record(torch.cuda.current_stream(device))

    def synchronize(self) -> None:
        """Block this thread until the device gets there."""
        if self._event:
            self._event.synchronize()

    def wait(self, device: torch.device) -> None:
        """Make later work on this device's current stream wait for the event."""
        if self._event:
            torch.cuda.current_stream(device).wait_event(self._event)

    def seconds_since(self, earlier: "Event") -> float:
        self.synchronize()
        if self._event and earlier._event:
            return float(earlier._event.elapsed_time(self._event)) / 1000
        return self._time - earlier._time


class Span(NamedTuple):
    """Some work on a device, or a share of it."""

    start: Event
    end: Event
    share: float = 1.0

    def seconds(self) -> float:
        return self.share * self.end.seconds_since(self.start)


class LaunchThrottle:
    """Keeps a thread at most `lead` pieces of work ahead of its GPU.

    Further ahead, CUDA's launch queue fills. A launch then blocks, and some hold the GIL while
    they do, which would stall every other thread.
    """

    def __init__(self, device: torch.device, lead: int) -> None:
        self._device, self._lead = device, lead
        self._events: collections.deque[Event] = collections.deque()

    def wait(self) -> None:
        beat()
        self._events.append(Event(self._device))
        if len(self._events) >= self._lead:
            self._events.popleft().synchronize()


class SideStream:
    """Copies that run beside a device's computation. One thread uses it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # Torch deals streams from a small pool for each priority. CUDA graphs record on the other.
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    def current(self) -> contextlib.AbstractContextManager[None]:
        return torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext()

    def upload(self, parts: list[Tensor], rows: int | None = None) -> Tensor:
        """Join host tensors on the device, padded with zeros to `rows`. Call `join` before use."""
        lengths = [part.shape[0] for part in parts]
        with self.current():
            shape = (rows or sum(lengths), *parts[0].shape[1:])
            whole = torch.empty(shape, dtype=parts[0].dtype, device=self.device)
            *places, padding = whole.split_with_sizes([*lengths, shape[0] - sum(lengths)])
            for place, part in zip(places, parts, strict=True):
                place.copy_(part.pin_memory() if self._stream else part, non_blocking=True)
            padding.zero_()
        if self._stream:
            whole.record_stream(torch.cuda.current_stream(self.device))
        return whole

    def download(self, matrices: list[Tensor]) -> tuple[list[list[Tensor]], Event]:
        """Copy tensors to the host in pieces. Return those, and the event that makes them valid."""
        computed = Event(self.device)
        with self.current():
            computed.wait(self.device)
            copies = []
            for matrix in matrices:
                pieces = in_pieces(matrix)
                copies.append([piece.to("cpu", non_blocking=True, copy=True) for piece in pieces])
                if self._stream:
                    matrix.record_stream(self._stream)
            return copies, Event(self.device)

    def join(self) -> None:
        """Make the device's later computation wait for this stream's work so far."""
        if self._stream:
            torch.cuda.current_stream(self.device).wait_stream(self._stream)
