"""Plain edits: set an attribute, wrap a function, or call two functions."""

import copy
import importlib
import inspect
import pkgutil
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import wrapt

from .._patch import Unsupported, require
from .wrappers import is_defined_with, layers, peek

_ABSENT = object()


class SetAttribute:
    """Give a module or class an attribute; undoing spares a value that someone set after us."""

    def __init__(self, owner: object, name: str, value: object) -> None:
        self._owner, self._name, self._value = owner, name, value
        self._before = vars(owner).get(name, _ABSENT)

    def apply(self) -> None:
        setattr(self._owner, self._name, self._value)

    def undo(self) -> None:
        if vars(self._owner).get(self._name) is not self._value:
            return
        if self._before is _ABSENT:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._before)


class Layer(SetAttribute):
    """A wrapper that others may wrap in turn. It must then do no harm once it is undone.

    It finds what it wraps in `wrapped`, or in its own `__wrapped__`. `reinstall` may change both.
    """

    _active = False

    def __init__(self, owner: object, name: str, wrapper: Any) -> None:
        super().__init__(owner, name, wrapper)
        self.wrapper = self._last_top = wrapper
        self._find_wrapped()

    def _find_wrapped(self) -> None:
        self._before = vars(self._owner).get(self._name, _ABSENT)
        self.wrapped = self.wrapper.__wrapped__ = inspect.getattr_static(self._owner, self._name)
        self._lower = layers(self.wrapped, self._name)

    def wrapped_functions(self) -> list[FunctionType]:
        """The plain functions of this name that lie beneath."""
        functions = (layer for layer in self._lower if type(layer) is FunctionType)
        return [function for function in functions if function.__code__.co_name == self._name]

    def is_active(self) -> bool:
        return self._active

    def apply(self) -> None:
        self._active = True
        super().apply()

    def undo(self) -> None:
        super().undo()
        self._active = False

    def reinstall(self) -> None:
        """A package that wrapped before us takes our layer off with its own. Put it back."""
        if vars(self._owner).get(self._name) is self._last_top:  # called as every trace ends
            return
        if self._is_missing_from(inspect.getattr_static(self._owner, self._name, None)):
            self._find_wrapped()
            self.apply()
        self._last_top = vars(self._owner).get(self._name)

    def _is_missing_from(self, top: object) -> bool:
        seen = layers(top, self._name)
        if any(layer is self.wrapper for layer in seen):
            return False
        # A wrapper may also hide ours, so only the sight of what lay beneath shows that it is gone.
        namesakes = [layer for layer in seen if peek(layer, "__name__") == self._name]
        return any(is_defined_with(self._owner, layer) for layer in namesakes) or any(
            layer is lower for layer in (top, *namesakes) for lower in self._lower
        )


class WrapFunction(Layer):
    def __init__(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        function = require(owner, name)
        if not callable(function):
            raise Unsupported(f"{name} is not a function")
        hide_from_dynamo(wrapper, Layer.is_active, _MethodWrapper.__call__)
        kind = _MethodWrapper if isinstance(owner, type) else FunctionWrapper
        super().__init__(owner, name, kind(function, wrapper, enabled=self.is_active))


class FunctionWrapper(wrapt.FunctionWrapper):  # type: ignore[type-arg]
    """wrapt's wrapper, which is pickled and copied by reference, as a function is."""

    class __bound_function_wrapper__(wrapt.BoundFunctionWrapper):  # type: ignore[type-arg]
        def __reduce_ex__(self, _protocol: object) -> Any:
            if (owner := getattr(self, "__self__", None)) is None:
                return _by_name(self)
            return getattr, (owner, self.__name__)

        def __copy__(self) -> Any:
            return self

        def __deepcopy__(self, memo: dict[int, Any]) -> Any:
            if (owner := getattr(self, "__self__", None)) is None:
                return self
            return getattr(copy.deepcopy(owner, memo), self.__name__)

    def __reduce_ex__(self, _protocol: object) -> Any:
        return _by_name(self)

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, _memo: object) -> Any:
        return self


def _by_name(function: Any) -> Any:
    # The qualified name of a builtin of torch's includes a class that no module has.
    name = function.__qualname__ if inspect.isfunction(function) else function.__name__
    path = f"{function.__module__}:{name}"
    # pickle insists on the very object, but each lookup of a method gives a new wrapper.
    return name if pkgutil.resolve_name(path) is function else (pkgutil.resolve_name, (path,))


class _MethodWrapper(FunctionWrapper):
    """wrapt finds no instance in a call of what another package took from the class's dict."""

    def __call__(self, instance: object, /, *args: Any, **kwargs: Any) -> Any:
        return self.__get__(instance, type(instance))(*args, **kwargs)


class Actions:
    def __init__(self, apply: Callable[[], object], undo: Callable[[], None]) -> None:
        self._apply, self._undo = apply, undo

    def apply(self) -> None:
        self._apply()

    def undo(self) -> None:
        self._undo()


class View:
    """An object with some of its attributes replaced."""

    def __init__(self, real: object, /, **replaced: object) -> None:
        vars(self).update(replaced, _real=real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


def module_subclass(base: type[ModuleType], **members: object) -> type[ModuleType]:
    """A type for one module, whose descriptors take precedence over the module's dict."""
    members |= {"__slots__": (), "__reduce__": _pickle_by_name}  # cloudpickle goes by exact type
    if sys.version_info >= (3, 14) and not hasattr(base, "__getattr__"):
        # Otherwise code that has become hot reads the dict, past any descriptor.
        members["__getattr__"] = base.__getattribute__
    return type(base.__name__, (base,), members)


def _pickle_by_name(module: ModuleType) -> tuple[object, ...]:
    return importlib.import_module, (module.__name__,)


def hide_from_dynamo(*functions: Callable[..., Any], with_callees: bool = False) -> None:
    """Keep Dynamo from compiling our functions when a compiled region reaches them.

    Dynamo would take the compile lock to look at the frame, and so stall a warm call.
    """
    if "torch._C" not in sys.modules:  # Triton, and this package, can be imported without torch
        return
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    actions = frames._FrameAction
    callees = actions.SKIP if with_callees else actions.DEFAULT
    strategy = frames._FrameExecStrategy(actions.SKIP, callees)
    for function in functions:
        frames.set_code_exec_strategy(function.__code__, strategy)
