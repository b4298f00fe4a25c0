"""The flag that `Tracer.trace` sets and `is_fx_symbolic_tracing` reads (to torch 2.13).

Every compiled call reads it, and raises "Detected that you are using FX to symbolically trace a
dynamo-optimized function" if any thread is tracing.
"""

import gc
import sys
import threading
from collections.abc import Callable
from types import CellType, FunctionType, ModuleType
from typing import Any

from .._mechanisms.edits import WrapFunction
from .._mechanisms.per_thread import per_thread_globals
from .._patch import Edit, NotNeeded, Patch, require


def _plan(symbolic_trace: ModuleType) -> list[Edit]:
    if isinstance(vars(symbolic_trace).get("_is_fx_tracing_tls"), threading.local):
        raise NotNeeded("this torch keeps the flag per thread")
    return per_thread_globals(symbolic_trace, {"_is_fx_tracing_flag": False})


class _Traces(threading.local):
    depth = 0


def _plan_wrappers(symbolic_trace: ModuleType) -> list[Edit]:
    """Leave the flag shared, and have its readers ask whether this thread is in a trace."""
    traces = _Traces()

    def trace(run: Callable[..., Any], _tracer: object, args: Any, kwargs: Any) -> Any:
        traces.depth += 1
        try:
            return run(*args, **kwargs)
        finally:
            traces.depth -= 1

    def read(is_tracing: Callable[[], bool], _self: None, _args: Any, _kwargs: Any) -> bool:
        return is_tracing() and traces.depth > 0

    edits: list[Edit] = [WrapFunction(require(symbolic_trace, "Tracer"), "trace", trace)]
    for name in {"is_fx_symbolic_tracing", "is_fx_tracing"} & vars(symbolic_trace).keys():
        edits.append(layer := WrapFunction(symbolic_trace, name, read))
        edits += [_Refill(cell, layer.wrapper) for cell in _cells_of_compiled(layer.wrapped)]
    return edits


def _cells_of_compiled(reader: object) -> list[CellType]:
    """A function that was compiled earlier holds the reader in its closure."""
    eval_frame = sys.modules.get("torch._dynamo.eval_frame")
    users = gc.get_referrers(vars(eval_frame)) if eval_frame else []
    cells = [cell for it in users if type(it) is FunctionType for cell in it.__closure__ or ()]
    return [cell for cell in cells if any(held is reader for held in gc.get_referents(cell))]


class _Refill:
    def __init__(self, cell: CellType, value: object) -> None:
        self._cell, self._value, self._before = cell, value, cell.cell_contents

    def apply(self) -> None:
        self._cell.cell_contents = self._value

    def undo(self) -> None:
        self._cell.cell_contents = self._before


PATCH = Patch("fx_tracing_flag", "torch.fx._symbolic_trace", _plan, fallback=_plan_wrappers)
