"""The hook with which a compile marks the code of new `GraphModule`s as not to be compiled.

It is in place for all threads (every release). A module that another thread builds, copies or
loads meanwhile runs eagerly for good wherever Dynamo meets it as a frame of its own.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._mechanisms.edits import WrapFunction
from .._patch import Edit, Patch, Unsupported, require


def _plan(convert_frame: ModuleType) -> list[Edit]:
    unmarked = require(convert_frame, "original_forward_from_src")
    lock = require(convert_frame, "compile_lock")
    if not hasattr(lock, "_is_owned"):
        raise Unsupported("compile_lock is not a re-entrant lock")
    compile_context = require(convert_frame, "CompileContext")

    def wrapper(marking: Callable[..., Any], _self: None, args: Any, kwargs: Any) -> Any:
        is_compiling = lock._is_owned() or compile_context.try_get() is not None
        return (marking if is_compiling else unmarked)(*args, **kwargs)

    return [WrapFunction(convert_frame, "fx_forward_from_src_skip_result", wrapper)]


PATCH = Patch("graph_module_code", "torch._dynamo.convert_frame", _plan)
