"""cuBLAS's workspaces, all of which are freed as a CUDA graph is warmed up or recorded (to 2.14).

That keeps a workspace out of the graph's pool. But another thread may be about to launch a matrix
product with its own: "an illegal memory access was encountered", or a tensor overwritten. With
other threads about, none is freed now. The graph's own are made beforehand, outside its pool.
"""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._mechanisms.edits import WrapFunction
from .._mechanisms.threads import single_threaded
from .._patch import Edit, NotNeeded, Patch, Unsupported, header

_LT_WORKSPACE_BYTES = 2**20  # torch's default


@functools.cache
def _pool(torch: ModuleType) -> Any:
    """Never released, so that a graph's workspace stays valid even if someone does free it."""
    return torch.cuda.graph_pool_handle()


def _plan(trees: ModuleType) -> list[Edit]:
    torch = sys.modules["torch"]
    if "isCUDABlasWorkspaceCachingEnabled" in header("ATen/cuda/CUDAContextLight.h"):
        raise NotNeeded("this torch keeps no workspaces between calls")
    if torch.version.cuda is None:
        raise NotNeeded("this is not a CUDA build")
    try:  # at::cuda::getCUDABlasLtWorkspace(), which Python has no name for
        make_lt_workspace = ctypes.CDLL("libtorch_cuda.so")["_ZN2at4cuda22getCUDABlasLtWorkspaceEv"]
    except (OSError, AttributeError) as error:
        raise Unsupported(f"cuBLASLt's workspace is out of reach: {error}") from None

    def keep_workspaces(clearing: Callable[[], Any], _self: None, _args: Any, _kwargs: Any) -> Any:
        device = torch.cuda.current_device()
        manager = trees.get_manager(device, create_if_none_exists=False)
        if manager is None or single_threaded():
            return clearing()
        with torch.cuda.stream(manager.stream):
            torch._C._cuda_beginAllocateCurrentThreadToPool(device, _pool(torch))
            try:
                torch.cuda.current_blas_handle()
                # Running out of memory would abort the process in there, and raises here.
                torch.empty(_LT_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
                make_lt_workspace()
            finally:
                torch._C._cuda_endAllocateToPool(device, _pool(torch))
        return contextlib.nullcontext()

    return [WrapFunction(trees, "clear_cublas_manager", keep_workspaces)]


PATCH = Patch("cublas_workspaces", "torch._inductor.cudagraph_trees", _plan, emulates=True)
