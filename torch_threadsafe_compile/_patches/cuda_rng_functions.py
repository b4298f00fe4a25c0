"""The stubs that AOTAutograd puts in place of `torch.cuda.set_rng_state` (every release).

Meanwhile other threads' calls do nothing, so a checkpointed dropout gets another mask in backward,
and wrong gradients. Only the compiling thread sees the stubs now.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from .._mechanisms.edits import WrapFunction
from .._mechanisms.overlay import pop_overlay, push_overlay
from .._patch import Edit, Patch


@contextlib.contextmanager
def _in_this_thread(name: str, stub: object) -> Iterator[object]:
    cuda = sys.modules["torch.cuda"]
    push_overlay(cuda, name, stub)
    try:
        yield stub
    finally:
        pop_overlay(cuda, name, stub)


def _patch(mock_patch: Callable[..., Any], _self: None, args: Any, kwargs: Any) -> Any:
    patcher = mock_patch(*args, **kwargs)  # it does nothing until it is entered
    if len(args) == 2 and args[0] in ("torch.cuda.get_rng_state", "torch.cuda.set_rng_state"):
        return _in_this_thread(args[0].rpartition(".")[2], args[1])
    return patcher


def _plan(aot_autograd: ModuleType) -> list[Edit]:
    wrappers = sys.modules["torch._functorch._aot_autograd.graph_capture_wrappers"]
    return [WrapFunction(module, "patch", _patch) for module in (aot_autograd, wrappers)]


PATCH = Patch("cuda_rng_functions", "torch._functorch.aot_autograd", _plan)
