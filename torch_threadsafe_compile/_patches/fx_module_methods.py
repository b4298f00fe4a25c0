"""What FX replaces during a trace: methods of `nn.Module` and functions of `math` (every release).

Other threads' modules get drawn into the trace ("module is not installed as a submodule"), and
their compiled code fails guards. Only the tracing thread sees FX's wrappers now.
"""

import inspect
import math
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from .._mechanisms.code_swap import rebind_globals
from .._mechanisms.edits import View, WrapFunction
from .._mechanisms.overlay import Overlay, pop_overlay, push_overlay
from .._mechanisms.wrappers import own_function, rebound
from .._patch import Edit, Patch, Unsupported, require


def _owner(fx_patch: Any) -> Any:
    """The class, or `math`. Other modules read FX's wrappers as bare globals, so they get None."""
    if isinstance(fx_patch.frame_dict, type):
        return fx_patch.frame_dict
    return math if fx_patch.frame_dict is vars(math) else None


def _dry_run(original: Callable[[], None], fx_patch: Any) -> None:
    """For other packages' wrappers, which may lie beneath ours."""
    scratch: object = {} if isinstance(fx_patch.frame_dict, dict) else SimpleNamespace()
    rebound(original, fx_patch._replace(frame_dict=scratch))()


def _patch(original: Callable[[], None], fx_patch: Any, _args: Any, _kwargs: Any) -> None:
    if owner := _owner(fx_patch):
        _dry_run(original, fx_patch)
        push_overlay(owner, fx_patch.fn_name, fx_patch.new_fn)
    else:
        original()


def _revert(original: Callable[[], None], fx_patch: Any, _args: Any, _kwargs: Any) -> None:
    owner, name, wrapper = _owner(fx_patch), fx_patch.fn_name, fx_patch.new_fn
    # A wrapper that is in force without an overlay was made before enable(), for all threads.
    if owner and (pop_overlay(owner, name, wrapper) or getattr(owner, name) is not wrapper):
        _dry_run(original, fx_patch)
    else:
        original()


def _through_overlays(name: str, record_name: str) -> Patch:
    def plan(symbolic_trace: ModuleType) -> list[Edit]:
        record = require(symbolic_trace, record_name)
        if getattr(record, "_fields", ()) != ("frame_dict", "fn_name", "orig_fn", "new_fn"):
            raise Unsupported(f"{record_name} has other fields")
        return [WrapFunction(record, "revert", _revert), WrapFunction(record, "patch", _patch)]

    return Patch(name, "torch.fx._symbolic_trace", plan)


def _getattr_static(*args: Any) -> Any:
    found = inspect.getattr_static(*args)
    return found.current() if isinstance(found, Overlay) else found


def _plan_lookup(utils: ModuleType) -> list[Edit]:
    """Dynamo looks past descriptors, and meets ours when it compiles beside a stalled trace."""
    stand_in = View(inspect, getattr_static=_getattr_static)
    return [rebind_globals(own_function(utils, "get_custom_getattr"), inspect=stand_in)]


PATCHES = (
    _through_overlays("fx_module_methods", "_PatchedFnSetAttr"),
    Patch("fx_module_lookup", "torch._dynamo.utils", _plan_lookup),
    _through_overlays("fx_math", "_PatchedFnSetItem"),
)
