"""The memory of a CUDA graph's inputs, while it is warmed up or recorded (every release).

That runs on a side stream, and frees inputs that the stream has yet to read. Another thread gets
the memory at once and overwrites it, and gradients are wrong in silence. The allocator is now told
of the side stream.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._mechanisms.edits import WrapFunction
from .._mechanisms.threads import single_threaded
from .._patch import Edit, Patch, require, require_gpu_build


def _record_stream(inputs: list[Any], stream: Any) -> None:
    """A function of its own, so that no variable keeps an input alive."""
    for value in inputs:
        if isinstance(value, sys.modules["torch"].Tensor) and value.device == stream.device:
            value.record_stream(stream)


def _on_side_stream(run: Callable[..., Any], manager: Any, args: Any, kwargs: Any) -> Any:
    if not single_threaded():
        _record_stream(args[0], manager.stream)
    return run(*args, **kwargs)


def _plan(trees: ModuleType) -> list[Edit]:
    require_gpu_build()
    manager = require(trees, "CUDAGraphTreeManager")
    return [
        WrapFunction(manager, name, _on_side_stream) for name in ("run_eager", "record_function")
    ]


PATCH = Patch("cuda_graph_inputs", "torch._inductor.cudagraph_trees", _plan)
