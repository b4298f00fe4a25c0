"""The device itself, while a CUDA graph is being captured on it (every release).

Another thread's device-wide synchronize breaks the capture, and both threads raise: "operation not
permitted when stream is capturing", "operation failed due to a previous error during capture".
Such calls now wait for the capture to end, and a capture waits for those under way.
"""

import threading
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from .._mechanisms import fair_lock
from .._mechanisms.counters import waiting
from .._mechanisms.edits import WrapFunction, hide_from_dynamo
from .._patch import Edit, Patch, require, require_gpu_build

_ALL_DEVICES = -1


class _Gate:
    """Any number of threads may synchronize at once. `_changed` guards both tables."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._captures: dict[int, tuple[int, int]] = {}  # by graph: the thread and the device
        self._synchronizing: dict[int, int] = {}  # by thread: the device

    def begin_capture(self, graph: object, device: int) -> None:
        with self._changed:
            self._captures[id(graph)] = threading.get_ident(), device
            self._wait(lambda: self._others_on(device, self._synchronizing.items()))

    def end_capture(self, graph: object) -> None:
        with self._changed:
            self._captures.pop(id(graph), None)
            self._changed.notify_all()

    def outside_captures(self, device: int, call: Callable[[], Any]) -> Any:
        me = threading.get_ident()
        with self._changed:
            self._wait(lambda: self._others_on(device, self._captures.values()))
            self._synchronizing[me] = device
        try:
            return call()
        finally:
            with self._changed:
                self._synchronizing.pop(me, None)
                self._changed.notify_all()

    def _others_on(self, device: int, uses: Iterable[tuple[int, int]]) -> list[int]:
        me = threading.get_ident()
        return [
            thread
            for thread, used in uses
            if thread != me and (used == device or _ALL_DEVICES in (used, device))
        ]

    def _wait(self, others: Callable[[], list[int]]) -> None:
        if not others():
            return
        with waiting("capturing a CUDA graph", others()):
            if not self._changed.wait_for(lambda: not others(), fair_lock.LONG_WAIT_SECONDS):
                fair_lock.report_long_wait("capturing a CUDA graph", others())
                self._changed.wait_for(lambda: not others())


def _plan(torch: ModuleType) -> list[Edit]:
    require_gpu_build()
    gate, graph_class = _Gate(), require(torch.cuda, "CUDAGraph")

    def begin(call: Callable[..., None], graph: object, args: Any, kwargs: Any) -> None:
        try:
            gate.begin_capture(graph, torch.cuda.current_device())
            call(*args, **kwargs)
        except BaseException:
            gate.end_capture(graph)
            raise

    def end(call: Callable[..., None], graph: object, args: Any, kwargs: Any) -> None:
        try:
            call(*args, **kwargs)
        finally:
            gate.end_capture(graph)

    def synchronize(call: Callable[..., Any], _self: None, args: Any, _kwargs: Any) -> Any:
        device = args[0] if args else torch._C._cuda_getDevice()
        return gate.outside_captures(device, lambda: call(*args))

    def free_memory(call: Callable[..., Any], _self: None, args: Any, _kwargs: Any) -> Any:
        return gate.outside_captures(_ALL_DEVICES, lambda: call(*args))

    wrappers: dict[tuple[object, str], Callable[..., Any]] = {
        (torch._C, "_cuda_synchronize"): synchronize,
        (torch._C, "_accelerator_synchronizeDevice"): synchronize,
        (torch._C, "_cuda_emptyCache"): free_memory,
        (torch._C, "_accelerator_emptyCache"): free_memory,
        (torch._C, "_host_emptyCache"): free_memory,
        (graph_class, "capture_end"): end,
    }
    edits: list[Edit] = [
        WrapFunction(owner, name, wrapper)
        for (owner, name), wrapper in wrappers.items()
        if name in vars(owner)
    ]
    edits.append(WrapFunction(graph_class, "capture_begin", begin))
    hide_from_dynamo(begin, end, synchronize, free_memory, with_callees=True)
    return edits


PATCH = Patch("cuda_capture", "torch", _plan)
