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

from .._code_swap import rebind_globals
from .._edits import hide_from_dynamo
from .._overlay import lay_over, lift
from .._patch import Edit, Patch, require


class _ForOneThread:
    """Functions look builtins up in a dict, so all threads must get the same object."""

    def __init__(self, override: Callable[..., Any], real: Callable[..., Any]) -> None:
        self._mine, self.real = threading.local(), real
        self._mine.override = override

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._mine, "override", self.real)(*args, **kwargs)


class _Builtins:
    """Stands for `builtins` where export first assigns an override, and later the old value."""

    def __getattr__(self, name: str) -> Any:
        return getattr(builtins, name)

    def __setattr__(self, name: str, value: Any) -> None:
        now = getattr(builtins, name)
        is_restore = isinstance(now, _ForOneThread) and value is now.real
        setattr(builtins, name, value if is_restore else _ForOneThread(value, now))


class _Math(threading.local):
    def __init__(self) -> None:
        vars(self)["replaced"] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(math, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self.replaced and self.replaced[-1] is value:
            lift(math, name, getattr(math, name))
            self.replaced.pop()
        else:
            self.replaced.append(getattr(math, name))
            lay_over(math, name, value)


def _plan(non_strict_utils: ModuleType) -> list[Edit]:
    override = require(non_strict_utils, "_override_builtin_ops")
    hide_from_dynamo(_ForOneThread.__call__)
    return [rebind_globals(override, "_override_builtin_ops", builtins=_Builtins(), math=_Math())]


PATCH = Patch("export_builtins", "torch._export.non_strict_utils", _plan)
