"""Let one thread replace an attribute of a module or class for itself alone.

While any overlay is in force, a descriptor gives each thread its own value, and all others the very
object that was there before, so that their guards hold. A class holds the descriptor itself. A
module gets a subclass of its type that does, which serves every `module.name`, but no bare global.
For code that saves, replaces and restores attributes, `assignments_per_thread` does the rest.
"""

import functools
import threading
from types import ModuleType
from typing import Any

from .code_swap import SwapCode, route_assignments
from .edits import hide_from_dynamo, module_subclass
from .threads import after_fork

Owner = ModuleType | type
_ABSENT: Any = object()
# Guards `_overlays`, their layers and their places in owners. Lookups go without it.
_lock = threading.RLock()
_overlays: dict[tuple[Owner, str], "Overlay"] = {}
_assigned = threading.local()


class Overlay:
    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name, self.shared = owner, name, vars(owner).get(name, _ABSENT)
        self.layers: dict[int, list[Any]] = {}  # by thread, the latest last

    def current(self) -> Any:
        mine = self.layers.get(threading.get_ident())
        return mine[-1] if mine else self.shared

    def install(self) -> None:
        raise NotImplementedError

    def remove(self) -> None:
        raise NotImplementedError


class _OnClass(Overlay):
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        value = self.current()
        return value.__get__(instance, owner) if hasattr(type(value), "__get__") else value

    def install(self) -> None:
        if (found := vars(self.owner).get(self.name, _ABSENT)) is not self:
            self._before = found  # a plain assignment may have taken our place since the last time
            self.shared = self.shared if found is _ABSENT else found
            setattr(self.owner, self.name, self)

    def remove(self) -> None:
        if vars(self.owner).get(self.name) is not self:
            return
        if self._before is _ABSENT:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, self._before)


class _OnModule(Overlay):
    def __get__(self, module: ModuleType | None, _owner: type | None = None) -> Any:
        if module is None:
            return self
        if self.layers.get(threading.get_ident()):
            return self.current()
        found = vars(module).get(self.name, self.shared)
        return self.shared if type(found) is _BareGlobal else found

    def __set__(self, module: ModuleType, value: object) -> None:
        self.shared = value
        if type(vars(module).get(self.name)) is not _BareGlobal:
            vars(module)[self.name] = value

    def install(self) -> None:
        base: Any = type(self.owner)
        kinds = [kind for kind in base.__mro__ if "_holds_overlays" in vars(kind)]
        self._kind = kinds[0] if kinds else _subclass_for(self.owner, base)
        setattr(self._kind, self.name, self)
        if not kinds:
            self.owner.__class__ = self._kind

    def remove(self) -> None:
        if type(vars(self.owner).get(self.name)) is _BareGlobal:
            vars(self.owner)[self.name] = self.shared
        delattr(self._kind, self.name)
        in_use = any(type(member) is _OnModule for member in vars(self._kind).values())
        if not in_use and type(self.owner) is self._kind:
            self.owner.__class__ = self._kind.__bases__[0]


@functools.cache
def _subclass_for(_module: ModuleType, base: type[ModuleType]) -> type[ModuleType]:
    return module_subclass(base, _holds_overlays=True)


class _BareGlobal:
    """Stands for a function or class in the dict where the module's own code looks it up."""

    def __init__(self, overlay: Overlay) -> None:
        self._current = overlay.current

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._current()(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._current(), name)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self._current())

    def __subclasscheck__(self, cls: type) -> bool:
        return issubclass(cls, self._current())


def push_overlay(owner: Owner, name: str, value: object, *, otherwise: object = _ABSENT) -> None:
    """Replace the attribute for this thread. Others get `otherwise` if the owner defines none."""
    with _lock:
        if (overlay := _overlays.get((owner, name))) is None:
            hide_from_dynamo(_OnClass.__get__, _OnModule.__get__, with_callees=True)
            hide_from_dynamo(_OnModule.__set__, Overlay.current, with_callees=True)
            overlay = (_OnClass if isinstance(owner, type) else _OnModule)(owner, name)
            if overlay.shared is _ABSENT:
                overlay.shared = getattr(owner, name) if otherwise is _ABSENT else otherwise
            _overlays[owner, name] = overlay
        overlay.layers[threading.get_ident()] = [*_layers_besides(overlay, value), value]
        overlay.install()


def pop_overlay(owner: Owner, name: str, value: object) -> bool:
    """Take back one `push_overlay`. Return False if this thread has made none with that value."""
    with _lock:
        if (overlay := _overlays.get((owner, name))) is None:
            return False
        me, rest = threading.get_ident(), _layers_besides(overlay, value)
        was_there = len(rest) < len(overlay.layers.get(me, ()))
        overlay.layers[me] = rest
        _remove_if_unused(overlay)
        return was_there


def assign(owner: Any, name: str, value: object) -> None:
    """`setattr` for code that replaces an attribute, and later assigns what it had read there.

    On a module or class the assignment holds for this thread. Any other object gets a plain one.
    """
    if not isinstance(owner, Owner):
        setattr(owner, name, value)
        return
    mine = vars(_assigned).setdefault("values", {})
    original, previous = mine.pop((owner, name), (getattr(owner, name), _ABSENT))
    with _lock:
        pop_overlay(owner, name, previous)
        if value != original:  # not `is`: a wrapt wrapper is bound anew at each lookup
            mine[owner, name] = original, value
            push_overlay(owner, name, value)
            if isinstance(owner, ModuleType) and _may_be_read_bare(owner, original):
                vars(owner)[name] = _BareGlobal(_overlays[owner, name])


def assignments_per_thread(module: ModuleType, path: str) -> SwapCode:
    """Plan to make the function at `path` use `assign` for every attribute that it sets."""
    return route_assignments(module, path, assign)


def _may_be_read_bare(module: ModuleType, value: object) -> bool:
    """A module's own functions stay in its dict, where the guards of compiled callers look."""
    is_imported = getattr(value, "__module__", None) != module.__name__
    return isinstance(value, type) or (callable(value) and is_imported)


def _layers_besides(overlay: Overlay, value: object) -> list[Any]:
    return [layer for layer in overlay.layers.get(threading.get_ident(), ()) if layer is not value]


def _remove_if_unused(overlay: Overlay) -> None:
    if not any(overlay.layers.values()):
        overlay.remove()
        del _overlays[overlay.owner, overlay.name]


def _forget_other_threads() -> None:
    """In a forked child, a new thread may get the id of one that had overlays in the parent."""
    global _lock
    _lock, me = threading.RLock(), threading.get_ident()
    for overlay in list(_overlays.values()):
        overlay.layers = {me: overlay.layers.get(me, [])}
        _remove_if_unused(overlay)


after_fork(_forget_other_threads)
