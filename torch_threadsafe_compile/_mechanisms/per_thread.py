"""Give each thread its own value of some module globals."""

import copy
import operator
import threading
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from .._patch import Edit, require
from .code_swap import route_through_module
from .edits import hide_from_dynamo, module_subclass
from .inherited import Inherited
from .threads import after_fork

_lock = threading.RLock()
after_fork(lambda: _lock._at_fork_reinit())  # type: ignore[attr-defined]


def per_thread_globals(
    module: ModuleType, idle_values: Mapping[str, object], *, inherited: bool = False
) -> list[Edit]:
    """Plan the edits. `idle_values` holds what each global is outside any trace or block.

    With `inherited`, autograd's threads see the values of the thread that they work for.
    """
    for name in idle_values:
        require(module, name)
    properties = _ModuleProperties(module, idle_values, _InheritedValues if inherited else _Values)
    return [properties, *route_through_module(module, frozenset(idle_values), properties.values)]


def per_thread_attributes(module: ModuleType, idle_values: Mapping[str, object]) -> Edit:
    """The same, for globals that torch only ever reaches through their module."""
    for name in idle_values:
        require(module, name)
    return _ModuleProperties(module, idle_values, _Values)


class _Values(threading.local):
    """Starts each thread with idle values of its own, and lists them where `undo` finds them."""

    def __init__(self, idle_values: Mapping[str, object], by_thread: dict[int, Any]) -> None:
        vars(self).update(copy.deepcopy(idle_values))
        by_thread[threading.get_ident()] = vars(self)


class _InheritedValues:
    """The same, for a thread and for autograd's threads while they work for it."""

    def __init__(self, idle_values: Mapping[str, object], by_thread: dict[int, Any]) -> None:
        def make() -> dict[str, object]:
            values = {name: {} if idle == {} else idle for name, idle in idle_values.items()}
            by_thread[threading.get_ident()] = values
            return values

        vars(self).update(_values=Inherited(make), _idle_values=idle_values)
        hide_from_dynamo(
            _InheritedValues.__getattr__, _InheritedValues.__setattr__, with_callees=True
        )

    def __getattr__(self, name: str) -> Any:
        if (values := self._values.peek()) is not None:
            return values[name]
        idle = self._idle_values[name]
        return self._values.get()[name] if idle == {} else idle

    def __setattr__(self, name: str, value: object) -> None:
        self._values.get()[name] = value


class _ModuleProperties:
    """Backs attributes of a module with a `threading.local`, through a subclass of its type.

    Reads take no lock. `_lock` orders writes and undo.
    """

    def __init__(self, module: ModuleType, idle_values: Mapping[str, object], kind: type) -> None:
        self._module, self._idle_values = module, idle_values
        self._by_thread: dict[int, dict[str, Any]] = {}
        self.values = kind(idle_values, self._by_thread)
        hide_from_dynamo(_Values.__init__, with_callees=True)
        self._applied = False
        self._slot = f"_per_thread_{min(idle_values)}"
        self._properties = {name: self._property(name) for name in idle_values}

    def _property(self, name: str) -> property:
        def write(_module: ModuleType, value: object) -> None:
            with _lock:
                # A use that began before apply() set the real global, so it must clear that.
                ends_earlier_use = value is getattr(self.values, name) is self._idle_values[name]
                setattr(self.values, name, value)
                if ends_earlier_use or not self._applied:
                    vars(self._module)[name] = value

        hide_from_dynamo(write, with_callees=True)
        return property(operator.attrgetter(f"{self._slot}.{name}"), write)

    def apply(self) -> None:
        self._base = type(self._module)
        members = {self._slot: self.values, **self._properties}
        self._subclass = module_subclass(self._base, **members)
        self._applied = True
        self._module.__class__ = self._subclass

    def undo(self) -> None:
        with _lock:
            self._applied = False
            # A thread that is part way through a use goes on with the real global.
            for values in list(self._by_thread.values()):
                for name, value in values.items():
                    if isinstance(value, dict):
                        vars(self._module)[name].update(value)
                    elif value is not self._idle_values[name]:
                        vars(self._module)[name] = value
            for name in self._properties:
                delattr(self._subclass, name)
            if type(self._module) is self._subclass:
                self._module.__class__ = self._base
