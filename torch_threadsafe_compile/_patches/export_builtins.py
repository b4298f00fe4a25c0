"""The `max`, `min` and `math.pow` that a non-strict export puts in place (every release).

In other threads `max` of two tensors becomes elementwise, and `math.pow(2, 3)` an int. The
overrides now act in the exporting thread alone.
"""

import builtins
import math
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._mechanisms.code_swap import rebind_globals
from .._mechanisms.edits import hide_from_dynamo
from .._mechanisms.overlay import assign
from .._mechanisms.threads import after_fork
from .._mechanisms.wrappers import own_function
from .._patch import Edit, Patch


class _PerThread:
    """Functions look builtins up in a dict, so all threads must get the same object."""

    def __init__(self, real: Callable[..., Any]) -> None:
        self.real, self._here = real, threading.local()  # which Dynamo can trace, inside a `cond`
        self.exporting: set[int] = set()

    def mine(self) -> list[Callable[..., Any]]:
        """The real function, and then this thread's overrides."""
        return getattr(self._here, "functions", [self.real])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.mine()[-1](*args, **kwargs)

    def set_mine(self, name: str, functions: list[Callable[..., Any]]) -> None:
        self._here.functions = functions
        (self.exporting.add if functions[1:] else self.exporting.discard)(threading.get_ident())
        setattr(builtins, name, self if self.exporting else self.real)


class _Builtins:
    """Stands for `builtins` where export first assigns an override, and later the old value."""

    _lock = threading.Lock()

    def __getattr__(self, name: str) -> Any:
        now = getattr(builtins, name)
        return now.mine()[-1] if isinstance(now, _PerThread) else now

    def __setattr__(self, name: str, value: Any) -> None:
        with self._lock:
            now = getattr(builtins, name)
            function = now if isinstance(now, _PerThread) else _PerThread(now)
            mine = function.mine()
            is_restore = len(mine) > 1 and value is mine[-2]
            function.set_mine(name, mine[:-1] if is_restore else [*mine, value])


def _forget_other_threads() -> None:
    _Builtins._lock = threading.Lock()
    for name, function in list(vars(builtins).items()):
        if isinstance(function, _PerThread):
            function.exporting.clear()
            function.set_mine(name, function.mine())


after_fork(_forget_other_threads)


class _Math:
    def __getattr__(self, name: str) -> Any:
        return getattr(math, name)

    def __setattr__(self, name: str, value: Any) -> None:
        assign(math, name, value)


def _plan(non_strict_utils: ModuleType) -> list[Edit]:
    override = own_function(non_strict_utils, "_override_builtin_ops")
    hide_from_dynamo(_PerThread.__call__, _PerThread.mine)
    return [rebind_globals(override, builtins=_Builtins(), math=_Math())]


PATCH = Patch("export_builtins", "torch._export.non_strict_utils", _plan)
