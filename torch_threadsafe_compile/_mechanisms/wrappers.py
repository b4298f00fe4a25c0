"""Look through the wrappers that torch, we and other packages put around a function."""

import contextlib
import functools
import gc
import inspect
import itertools
import sys
from collections.abc import Iterator
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import wrapt

from .._patch import Unsupported
from .threads import callers

_MOST_LAYERS = 200  # an object may make up a new `__wrapped__` each time that it is asked


def layers(outermost: object, name: str) -> list[Any]:
    """`outermost`, and all that it can be seen to call in turn when it stands for `name`."""
    found = [outermost]
    for layer in itertools.islice(found, _MOST_LAYERS):
        for inner in _held_by(layer, name):
            if inner is not None and not any(inner is known for known in found):
                found.append(inner)
    return found


def peek(stranger: object, name: str) -> Any:
    """The attribute or None. A proxy that a wrapper holds, such as Flask's, may raise anything."""
    with contextlib.suppress(Exception):
        return getattr(stranger, name)
    return None


def is_defined_with(owner: object, function: Any) -> bool:
    """Whether it comes from the module `owner`, or that of the class. Anyone can copy a name."""
    home = sys.modules.get(owner.__module__) if isinstance(owner, type) else owner
    return type(function) is FunctionType and function.__globals__ is peek(home, "__dict__")


def _held_by(layer: Any, name: str) -> Iterator[object]:
    yield peek(layer, "__wrapped__")
    kind = type(layer)  # wrapt's proxies deceive `isinstance`
    if issubclass(kind, wrapt.FunctionWrapper | wrapt.BoundFunctionWrapper):
        yield from (layer._self_wrapper, layer._self_parent)
    elif kind is MethodType:
        yield layer.__func__
    elif kind is functools.partial:
        yield layer.func
    elif kind is FunctionType:
        for cell in layer.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is empty
                if callable(cell.cell_contents):
                    yield cell.cell_contents
        for used in map(layer.__globals__.get, layer.__code__.co_names):
            if callable(used) and peek(used, "__name__") == name:
                yield used


def functions_under(module: ModuleType, path: str) -> Iterator[FunctionType]:
    """Yield what may be the module's own function at a dotted `path`, the likeliest first."""

    def candidates() -> Iterator[Any]:
        named: object = module
        for name in path.split("."):
            named = getattr(named, name, None)
        yield from layers(named, name)
        yield from gc.get_referrers(vars(module))  # slow, but no wrapper can hide it from this

    return (candidate for candidate in candidates() if type(candidate) is FunctionType)


def own_function(module: ModuleType, path: str, qualname: str | None = None) -> FunctionType:
    """The function that `module` defined at `path`, or the decorator's there with `qualname`."""
    for function in functions_under(module, path):
        names = function.__code__.co_qualname, function.__qualname__
        if names == (qualname or path, path) and is_defined_with(module, function):
            return function
    raise Unsupported(f"{module.__name__}.{path} is missing, or was replaced")


def callers_of(cls: type, name: str) -> Iterator[FrameType]:
    """`callers()` inside our wrapper of a method, without others' wrappers around ours."""
    if type(vars(cls).get(name)).__module__ == f"{__package__}.edits":  # ours is the outermost
        return callers()
    found = layers(inspect.getattr_static(cls, name), name)
    codes = [layer.__code__ for layer in found if type(layer) is FunctionType]
    return itertools.dropwhile(lambda frame: frame.f_code in codes, callers())


def rebound(method: Any, instance: object) -> Any:
    """A bound method, wrapt's or Python's, for another instance."""
    if type(method) is MethodType:
        function = method.__func__
    else:  # called through its class, wrapt's is a partial of the function
        function = peek(method, "_self_parent") or method.__wrapped__
    return function.__get__(instance, type(instance))
