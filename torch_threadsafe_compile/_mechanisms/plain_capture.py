"""Capture and replay a CUDA graph through the CUDA runtime itself, leaving generators out of it."""

import ctypes
import functools
import sys
import weakref
from types import ModuleType
from typing import Any

_THREAD_LOCAL = 1  # cudaStreamCaptureModeThreadLocal
_AUTO_FREE_ON_LAUNCH = 1  # cudaGraphInstantiateFlagAutoFreeOnLaunch


@functools.cache
def load_runtime(torch: ModuleType) -> ctypes.CDLL:
    """Return the library that torch has loaded. Raises OSError if there is none by that name."""
    major = str(torch.version.cuda).partition(".")[0]
    name = f"cudart64_{major}.dll" if sys.platform == "win32" else f"libcudart.so.{major}"
    return ctypes.CDLL(name)


class PlainGraph:
    """Capture begins at once, on the current stream, with allocations going to `pool`."""

    def __init__(self, torch: ModuleType, pool: tuple[int, int]) -> None:
        self._torch, self._runtime, self._pool = torch, load_runtime(torch), pool
        self._device = torch.cuda.current_device()
        self._stream = self._current_stream()
        self._executable = ctypes.c_void_p()
        torch._C._cuda_beginAllocateCurrentThreadToPool(self._device, pool)
        release = functools.partial(torch._C._cuda_releasePool, self._device, pool)
        weakref.finalize(self, _free, self._runtime, self._executable, release).atexit = False
        try:
            self._call("cudaStreamBeginCapture", self._stream, _THREAD_LOCAL)
        except BaseException:
            torch._C._cuda_endAllocateToPool(self._device, pool)
            raise

    def end_capture(self) -> None:
        graph = ctypes.c_void_p()
        try:
            self._call("cudaStreamEndCapture", self._stream, ctypes.byref(graph))
        finally:
            self._torch._C._cuda_endAllocateToPool(self._device, self._pool)
        try:
            flags = ctypes.c_ulonglong(_AUTO_FREE_ON_LAUNCH)
            self._call(
                "cudaGraphInstantiateWithFlags", ctypes.byref(self._executable), graph, flags
            )
        finally:
            self._runtime.cudaGraphDestroy(graph)

    def replay(self) -> None:
        with self._torch.cuda.device(self._device):
            self._call("cudaGraphLaunch", self._executable, self._current_stream())

    def _current_stream(self) -> ctypes.c_void_p:
        return ctypes.c_void_p(self._torch._C._cuda_getCurrentRawStream(self._device))

    def _call(self, function: str, *args: object) -> None:
        if error := getattr(self._runtime, function)(*args):
            self._runtime.cudaGetLastError()  # or torch would report it again, for another call
            raise self._torch.cuda.CudaError(error)


def _free(runtime: ctypes.CDLL, executable: ctypes.c_void_p, release_pool: Any) -> None:
    if executable:
        runtime.cudaGraphExecDestroy(executable)
    release_pool()
