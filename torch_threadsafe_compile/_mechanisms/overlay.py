"""Let one thread replace an attribute of a module for itself alone.

The module's dict stays as it is. While any overlay is in force, the module has a subclass of its
type, with a descriptor for each name. That serves every `module.name`, but no bare global.
"""

import threading
from types import ModuleType
from typing import Any

from .edits import hide_from_dynamo, module_subclass
from .threads import after_fork

# Guards the modules' types and the descriptors' counts. Lookups go without it.
_lock = threading.Lock()
_subclasses: dict[ModuleType, type[ModuleType]] = {}


class _Overlaid:
    def __init__(self, name: str) -> None:
        self._name, self._per_thread, self.count = name, threading.local(), 0
        hide_from_dynamo(_Overlaid.__get__, _Overlaid.__set__, with_callees=True)

    def layers(self) -> dict[int, object]:
        return vars(self._per_thread).setdefault("layers", {})  # type: ignore[no-any-return]

    def __get__(self, module: ModuleType | None, _owner: type | None = None) -> Any:
        if module is None:
            return self
        return next(reversed(self.layers().values()), vars(module)[self._name])

    def __set__(self, module: ModuleType, value: object) -> None:
        vars(module)[self._name] = value


def lay_over(module: ModuleType, name: str, value: object) -> None:
    with _lock:
        base = type(module)
        if module not in _subclasses:
            _subclasses[module] = module_subclass(base)
        subclass = _subclasses[module]
        if name not in vars(subclass):
            setattr(subclass, name, _Overlaid(name))
        attribute = vars(subclass)[name]
        attribute.count += id(value) not in attribute.layers()
        attribute.layers()[id(value)] = value
        if not issubclass(base, subclass):
            module.__class__ = subclass


def lift(module: ModuleType, name: str, value: object) -> bool:
    """Take back one `lay_over`. Return False if this thread has made none with that value."""
    with _lock:
        subclass = _subclasses.get(module, ModuleType)
        attribute = vars(subclass).get(name)
        if attribute is None or attribute.layers().pop(id(value), None) is None:
            return False
        attribute.count -= 1
        if not attribute.count:
            delattr(subclass, name)
        in_use = any(isinstance(member, _Overlaid) for member in vars(subclass).values())
        if not in_use and type(module) is subclass:
            module.__class__ = subclass.__bases__[0]
        return True


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


after_fork(_renew_lock)
