"""What AOTAutograd and Inductor keep in globals when called without Dynamo (every release).

`torch._inductor.compile`, AOTInductor and `aot_function` do not take Dynamo's lock, so overlapping
calls share counters, caches and the state of lowering. Each call now takes the global lock.
"""

import contextlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._mechanisms.edits import WrapFunction
from .._mechanisms.global_lock import GlobalLockGuard
from .._patch import Edit, Patch


def _plan_inductor(compile_fx: ModuleType) -> list[Edit]:
    main = "_compile_fx_main" if "_compile_fx_main" in vars(compile_fx) else "compile_fx"  # 2.9
    names = (main, "_compile_fx_inner")
    return [WrapFunction(compile_fx, name, GlobalLockGuard().around) for name in names]


def _plan_aot_autograd(aot_autograd: ModuleType) -> list[Edit]:
    global_lock = GlobalLockGuard()

    def create_state(create: Callable[..., Any], _self: None, args: Any, kwargs: Any) -> Any:
        # Every entry point starts here, with a stack that it closes once the compile is over.
        stack: contextlib.ExitStack = args[0] if args else kwargs["stack"]
        stack.enter_context(global_lock)
        return create(*args, **kwargs)

    return [WrapFunction(aot_autograd, "create_aot_state", create_state)]


PATCHES = (
    Patch("inductor_turn", "torch._inductor.compile_fx", _plan_inductor),
    Patch("aot_autograd_turn", "torch._functorch.aot_autograd", _plan_aot_autograd),
)
