"""What torch's own loaders keep where all threads see it (every release).

The first thread to leave `safe_globals` takes the class off everyone's list, and meanwhile all may
load it. To 2.13, one load clears the sparse tensors that another has yet to validate. Threads that
share a `PackageImporter` get half imported modules, and each other's `map_location`.
"""

import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from .._mechanisms.attributes import AttributePerThread, ListPerThread
from .._mechanisms.code_swap import rebind_globals
from .._mechanisms.edits import SetAttribute, WrapFunction
from .._mechanisms.threads import after_fork
from .._mechanisms.wrappers import own_function
from .._patch import Edit, Patch, require


class _SafeGlobals:
    """torch's set, and what this thread's blocks add. `_lock` orders the changes of torch's set."""

    _lock = threading.RLock()

    def __init__(self, unpickler: ModuleType) -> None:
        self._unpickler, self._here = unpickler, threading.local()

    def _blocks(self) -> list[tuple[object, set[object]]]:
        return vars(self._here).setdefault("blocks", [])  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator[object]:
        mine = [allowed for _, allowed in self._blocks()]
        return iter(self._unpickler._marked_safe_globals_set.union(*mine))

    def enter(self, allowed: list[object]) -> None:
        self._blocks().append((allowed, set(allowed)))

    def exit(self, allowed: list[object]) -> None:
        blocks = self._blocks()
        if places := [index for index, (given, _) in enumerate(blocks) if given is allowed]:
            del blocks[places[-1]]
        else:  # it was entered before enable()
            self._unpickler._remove_safe_globals(allowed)

    def change(self, function: Callable[..., None], _self: None, args: Any, kwargs: Any) -> None:
        with self._lock:
            function(*args, **kwargs)

    def clear(self, function: Callable[..., None], _self: None, args: Any, kwargs: Any) -> None:
        self.change(function, None, args, kwargs)
        for _, allowed in self._blocks():
            allowed.clear()


def _plan_load(_serialization: ModuleType) -> list[Edit]:
    unpickler, utils = sys.modules["torch._weights_only_unpickler"], sys.modules["torch._utils"]
    safe = _SafeGlobals(unpickler)
    stand_ins = {
        "_get_safe_globals": {"_marked_safe_globals_set": safe},
        "_get_user_allowed_globals": {"_marked_safe_globals_set": safe},
        "_safe_globals.__enter__": {"_add_safe_globals": safe.enter},
        "_safe_globals.__exit__": {"_remove_safe_globals": safe.exit},
    }
    edits: list[Edit] = [
        *(rebind_globals(own_function(unpickler, path), **it) for path, it in stand_ins.items()),
        WrapFunction(unpickler, "_add_safe_globals", safe.change),
        WrapFunction(unpickler, "_clear_safe_globals", safe.clear),
    ]
    name, tensors = "_sparse_tensors_to_validate", ListPerThread()
    return edits + [SetAttribute(it, name, tensors) for it in (utils, unpickler) if name in vars(it)]


_import_locks: "weakref.WeakKeyDictionary[object, threading.RLock]" = weakref.WeakKeyDictionary()


def _one_at_a_time(function: Callable[..., Any], importer: object, args: Any, kwargs: Any) -> Any:
    with _import_locks.setdefault(importer, threading.RLock()):
        return function(*args, **kwargs)


def _plan_importer(package_importer: ModuleType) -> list[Edit]:
    importer = require(package_importer, "PackageImporter")
    names = "storage_context", "last_map_location"
    return [
        WrapFunction(importer, "_gcd_import", _one_at_a_time),
        *(SetAttribute(importer, name, AttributePerThread(name)) for name in names),
    ]


def _renew_locks() -> None:
    _SafeGlobals._lock = threading.RLock()
    _import_locks.clear()


after_fork(_renew_locks)

PATCHES = (
    Patch("torch_load", "torch.serialization", _plan_load),
    Patch("package_importer", "torch.package.package_importer", _plan_importer),
)
