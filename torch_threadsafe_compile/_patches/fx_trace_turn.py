"""What `Tracer.trace` patches for the length of a trace (every release).

Overlapping traces undo each other's patches, and a compile that starts meanwhile lifts them, so
graphs change in silence. Each trace now takes the global lock. The hook is the context in which a
trace patches, not `Tracer.trace` itself: Dynamo wraps that, and would bury our layer for good.
"""

import contextlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._mechanisms.block import Block, Steps
from .._mechanisms.edits import WrapFunction
from .._mechanisms.global_lock import GlobalLockGuard
from .._patch import Edit, Patch, require


def _plan(symbolic_trace: ModuleType) -> list[Edit]:
    global_lock = GlobalLockGuard()

    def under_lock(patching: contextlib.AbstractContextManager[object]) -> Steps:
        with global_lock, patching as patcher:
            yield patcher

    def wrapper(new_patcher: Callable[..., Any], _instance: None, args: Any, kwargs: Any) -> object:
        return Block(lambda: under_lock(new_patcher(*args, **kwargs)))

    return [
        WrapFunction(symbolic_trace, "_new_patcher", wrapper),
        # A new tracer notes which functions `math` holds, and must not note another's wrappers.
        WrapFunction(require(symbolic_trace, "Tracer"), "__init__", global_lock.around),
    ]


PATCH = Patch("fx_trace_turn", "torch.fx._symbolic_trace", _plan)
