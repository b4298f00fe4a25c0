"""What `make_fx` sets up around its trace, such as the current tracer (every release).

Of two overlapping calls, the first to end restores the state under the other. The turn now covers
the whole call, not only the `Tracer.trace` inside it.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._edits import WrapFunction
from .._patch import Edit, Patch, require
from .._turn import Turn


def _plan(proxy_tensor: ModuleType) -> list[Edit]:
    turn = Turn()

    def trace_in_turn(trace: Callable[..., Any], _tracer: object, args: Any, kwargs: Any) -> Any:
        with turn:
            return trace(*args, **kwargs)

    return [WrapFunction(require(proxy_tensor, "_MakefxTracer"), "trace", trace_in_turn)]


PATCH = Patch("make_fx_turn", "torch.fx.experimental.proxy_tensor", _plan)
