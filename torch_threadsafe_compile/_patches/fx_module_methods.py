"""FX's patches on `nn.Module.__call__` and `__getattr__`, made by every trace (every release).

Other threads' modules get drawn into the trace ("module is not installed as a submodule"), and
their compiled modules fail guards. While a trace runs, the class now holds a descriptor that gives
FX's wrapper to the tracing thread alone, and to all others the very function it held before.
"""

import inspect
import threading
import weakref
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from .._mechanisms.code_swap import rebind_globals
from .._mechanisms.edits import View, WrapFunction, hide_from_dynamo
from .._mechanisms.threads import after_fork
from .._mechanisms.wrappers import own_function, rebound
from .._patch import Edit, Patch, Unsupported, require

# Guards the descriptors' contents and their places in classes. Lookups go without it.
_lock = threading.Lock()
_methods: "weakref.WeakSet[_MethodPerThread]" = weakref.WeakSet()


class _MethodPerThread:
    def __init__(self, cls: type, name: str, shared: Any) -> None:
        self.cls, self.name, self.shared = cls, name, shared
        self.fx_patches: dict[int, list[Any]] = {}  # by thread, innermost trace last
        _methods.add(self)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        mine = self.fx_patches.get(threading.get_ident())
        return (mine[-1].new_fn if mine else self.shared).__get__(instance, owner)


def _set_in_force(fx_patch: Any, in_force: bool) -> None:
    cls, name, me = fx_patch.frame_dict, fx_patch.fn_name, threading.get_ident()
    with _lock:
        method = vars(cls).get(name, fx_patch.orig_fn)
        if not isinstance(method, _MethodPerThread):
            method = _MethodPerThread(cls, name, method)
        if method.shared is fx_patch.new_fn:  # made before enable(), so for all threads
            method.shared = fx_patch.orig_fn
        mine = [other for other in method.fx_patches.get(me, []) if other is not fx_patch]
        method.fx_patches[me] = [*mine, fx_patch] if in_force else mine
        setattr(cls, name, method if any(method.fx_patches.values()) else method.shared)


def _forget_other_threads() -> None:
    """In a forked child, a new thread may get the id of one that was tracing in the parent."""
    global _lock
    _lock, me = threading.Lock(), threading.get_ident()
    for method in _methods:
        method.fx_patches = {me: method.fx_patches.get(me, [])}
        if vars(method.cls).get(method.name) is method and not method.fx_patches[me]:
            setattr(method.cls, method.name, method.shared)


after_fork(_forget_other_threads)


def _dry_run(original: Callable[[], None], fx_patch: Any) -> None:
    """For other packages' wrappers, which may lie beneath ours."""
    rebound(original, fx_patch._replace(frame_dict=SimpleNamespace()))()


def _patch(original: Callable[[], None], fx_patch: Any, _args: Any, _kwargs: Any) -> None:
    _dry_run(original, fx_patch)
    _set_in_force(fx_patch, True)


def _revert(original: Callable[[], None], fx_patch: Any, _args: Any, _kwargs: Any) -> None:
    _dry_run(original, fx_patch)
    _set_in_force(fx_patch, False)


def _plan(symbolic_trace: ModuleType) -> list[Edit]:
    record = require(symbolic_trace, "_PatchedFnSetAttr")
    if getattr(record, "_fields", ()) != ("frame_dict", "fn_name", "orig_fn", "new_fn"):
        raise Unsupported("_PatchedFnSetAttr has other fields")
    hide_from_dynamo(_MethodPerThread.__get__)
    return [
        WrapFunction(record, "revert", _revert),
        WrapFunction(record, "patch", _patch),
    ]


def _getattr_static(*args: Any) -> Any:
    found = inspect.getattr_static(*args)
    return found.__get__(None, found.cls) if isinstance(found, _MethodPerThread) else found


def _plan_lookup(utils: ModuleType) -> list[Edit]:
    """Dynamo looks past descriptors, and meets ours when it compiles beside a stalled trace."""
    stand_in = View(inspect, getattr_static=_getattr_static)
    return [rebind_globals(own_function(utils, "get_custom_getattr"), inspect=stand_in)]


PATCHES = (
    Patch("fx_module_methods", "torch.fx._symbolic_trace", _plan),
    Patch("fx_module_lookup", "torch._dynamo.utils", _plan_lookup),
)
