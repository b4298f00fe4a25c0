"""Give each thread its own value of some module globals."""

import copy
import operator
import threading
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from .._patch import Edit, require
from .code_swap import hot_global, route_through_module
from .edits import hide_from_dynamo, module_subclass
from .hot_flags import HotFlags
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
    swaps = route_through_module(module, frozenset(idle_values), properties.values)
    return [properties, *swaps, *properties.for_hot_readers()]


def per_thread_attributes(module: ModuleType, idle_values: Mapping[str, object]) -> Edit:
    """The same, for globals that torch only ever reaches through their module."""
    for name in idle_values:
        require(module, name)
    return _ModuleProperties(module, idle_values, _Values)


class _Values(threading.local):
    """Starts each thread with idle values of its own, and lists them where `undo` finds them."""

    def __init__(self, idle_values: Mapping[str, object], by_thread: dict[int, Any]) -> None:
        for name, idle in idle_values.items():  # a thread per request pays for each copy
            setattr(self, name, idle if isinstance(idle, bool | None) else copy.deepcopy(idle))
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

    `_lock` orders undo and the writes to the real globals.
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
        idle, values, real = self._idle_values[name], self.values, vars(self._module)

        def write(_module: ModuleType, value: object) -> None:
            # A use that began before apply() set the real global, so it must clear that.
            ends_earlier_use = value is idle is not real[name] and getattr(values, name) is idle
            setattr(values, name, value)
            if ends_earlier_use or not self._applied:  # or else undo() is yet to read the value
                with _lock:
                    real[name] = value

        hide_from_dynamo(write, with_callees=True)
        return property(operator.attrgetter(f"{self._slot}.{name}"), write)

    def for_hot_readers(self) -> list[Edit]:
        name = hot_global(self._module, frozenset(self._idle_values))
        if not name or any(idle is not False for idle in self._idle_values.values()):
            return []
        hot = HotFlags(self._module, name, self.values, self._idle_values, _lock)
        self._properties = {flag: hot.watching(flag, it) for flag, it in self._properties.items()}
        return [hot]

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
