"""Compiled autograd's flags, and the compiler that C++ keeps for all threads (every release).

One thread's block compiles every thread's backward, and any compile or `torch.func.grad` switches
it off for all. Each thread now has its own compiler, which C++ holds only during that thread's
backward. Such a backward takes the global lock, and runs beside no other.
"""

import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._mechanisms.block import Block
from .._mechanisms.edits import Actions, WrapFunction, hide_from_dynamo
from .._mechanisms.fair_lock import FairLock
from .._mechanisms.global_lock import GLOBAL_LOCK, GlobalLockGuard
from .._mechanisms.per_thread import per_thread_globals
from .._mechanisms.threads import after_fork
from .._patch import Edit, Patch, require

_FLAGS = {
    "compiled_autograd_enabled": False,
    "compiled_autograd_enabled_force_eager": False,
    "in_compiled_autograd_region": False,
    "active_disable_ctx": False,
    "depth": 0,
}
_OFF = (None, False)  # the compiler, and whether shapes are dynamic
_mutex = threading.RLock()
after_fork(lambda: _mutex._at_fork_reinit())  # type: ignore[attr-defined]


class _Compilers:
    """Stands in for autograd's engine while any thread has a compiler. `_mutex` guards that."""

    def __init__(self, torch: Any) -> None:
        self._torch_c, self._variable = torch._C, torch.autograd.Variable
        self._set = torch._C._dynamo.compiled_autograd.set_autograd_compiler
        self._here, self._users = threading.local(), 0
        self._lock, self._global_lock = FairLock("compiled autograd"), GlobalLockGuard()
        self._real = self._variable._execution_engine
        # Dynamo knows the engine by its type.
        members = {"run_backward": staticmethod(self.run_backward)}
        self._engine = type("Engine", (torch._C._ImperativeEngine,), members)()

    def set(self, set_compiler: Callable[..., Any], _self: None, args: Any, _kwargs: Any) -> Any:
        with _mutex:
            if args[0] is None and not self._users:
                return set_compiler(*args)
            prior, self._here.compiler = self._mine(), args
            self._count((args[0] is not None) - (prior[0] is not None))
            return prior

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        is_compiled = self._mine()[0] is not None
        # No compiled backward runs beside the global lock's holder, or an enclosing backward.
        wait = not GLOBAL_LOCK.is_mine() and self._torch_c._current_graph_task_id() < 0
        with Block(lambda: self._lock.holding(is_compiled, wait=wait)):
            if not is_compiled and not GLOBAL_LOCK.is_mine():
                return self._real.run_backward(*args, **kwargs)
            with self._global_lock:
                self._count(1)  # a compile inside it takes the thread's compiler away
                prior = self._set(*self._mine())
                try:
                    return self._real.run_backward(*args, **kwargs)
                finally:
                    self._set(*prior)
                    self._count(-1)

    def step_aside(self) -> None:
        with _mutex:
            if self._users:
                self._variable._execution_engine = self._real
                self._set(*self._mine())

    def _count(self, change: int) -> None:
        with _mutex:
            self._users += change
            self._variable._execution_engine = self._engine if self._users else self._real

    def _mine(self) -> tuple[Any, ...]:
        return getattr(self._here, "compiler", _OFF)


def _plan(compiled_autograd: ModuleType) -> list[Edit]:
    torch = sys.modules["torch"]
    require(torch.autograd.Variable, "_execution_engine")
    compilers = _Compilers(torch)
    edits = [
        *per_thread_globals(compiled_autograd, _FLAGS),
        Actions(lambda: None, compilers.step_aside),
        WrapFunction(torch._C._dynamo.compiled_autograd, "set_autograd_compiler", compilers.set),
    ]
    hide_from_dynamo(_Compilers.set, with_callees=True)
    hide_from_dynamo(_Compilers.run_backward, _Compilers._mine, _Compilers._count)
    hide_from_dynamo(FairLock.is_mine, Block.__init__, with_callees=True)
    return edits


PATCH = Patch("compiled_autograd", "torch._dynamo.compiled_autograd", _plan)
