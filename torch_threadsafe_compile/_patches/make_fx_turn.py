"""What `make_fx` sets up around its trace, such as the current tracer (every release).

Of two overlapping calls, the first to end restores the state under the other. The lock now covers
the whole call, not only the `Tracer.trace` inside it.
"""

from types import ModuleType

from .._mechanisms.edits import WrapFunction
from .._mechanisms.global_lock import GlobalLockGuard
from .._patch import Edit, Patch, require


def _plan(proxy_tensor: ModuleType) -> list[Edit]:
    return [WrapFunction(require(proxy_tensor, "_MakefxTracer"), "trace", GlobalLockGuard().around)]


PATCH = Patch("make_fx_turn", "torch.fx.experimental.proxy_tensor", _plan)
