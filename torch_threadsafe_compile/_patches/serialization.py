"""What torch's own loaders keep where all threads see it (every release).

The first thread to leave `safe_globals` takes the class off everyone's list, and meanwhile all may
load it. To 2.13, one load clears the sparse tensors that another has yet to validate. Beside
`torch.hub.load`, imports find the repository's modules. Threads that share a `PackageImporter` get
half imported modules, and each other's `map_location`.
"""

import contextlib
import pkgutil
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

_lock = threading.RLock()  # orders the changes of torch's safe globals, and of hub's folders


class _SafeGlobals:
    """torch's set, and what this thread's blocks add."""

    def __init__(self, unpickler: ModuleType) -> None:
        self._unpickler, self._here = unpickler, threading.local()

    def _blocks(self) -> list[tuple[object, set[object]]]:
        return vars(self._here).setdefault("blocks", [])  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator[object]:
        mine = [allowed for _, allowed in self._blocks()]
        return iter(set[object]().union(self._unpickler._marked_safe_globals_set, *mine))

    def enter(self, allowed: list[object]) -> None:
        self._blocks().append((allowed, set(allowed)))

    def exit(self, allowed: list[object]) -> None:
        blocks = self._blocks()
        if places := [index for index, (given, _) in enumerate(blocks) if given is allowed]:
            del blocks[places[-1]]
        else:  # it was entered before enable()
            self._unpickler._remove_safe_globals(allowed)

    def change(self, function: Callable[..., None], _self: None, args: Any, kwargs: Any) -> None:
        with _lock:
            function(*args, **kwargs)

    def clear(self, function: Callable[..., None], _self: None, args: Any, kwargs: Any) -> None:
        self.change(function, None, args, kwargs)
        for _, allowed in self._blocks():
            allowed.clear()


class _HubFolder:
    """Finds a hub repository's modules, while it is on `sys.path`, for the threads that load it."""

    def __init__(self, path: str) -> None:
        self.path, self.finder, self.threads = path, pkgutil.get_importer(path), list[int]()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.finder, name)

    def find_spec(self, name: str, target: ModuleType | None = None) -> Any:
        is_for_all = sys.path.count(self.path) > len(self.threads)  # the user has put it there too
        if self.finder and (is_for_all or threading.get_ident() in self.threads):
            return self.finder.find_spec(name, target)
        return None


@contextlib.contextmanager
def _on_own_path(add_to_sys_path: Any, _self: None, args: Any, kwargs: Any) -> Iterator[None]:
    path = args[0] if args else kwargs["path"]
    finders, me = sys.path_importer_cache, threading.get_ident()
    with _lock:
        folder: Any = finders.get(path)
        if not isinstance(folder, _HubFolder):
            folder = finders[path] = _HubFolder(path)
        folder.threads.append(me)
    try:
        with add_to_sys_path(path):
            yield
    finally:
        with _lock:
            folder.threads.remove(me)
            if not folder.threads:
                finders[path] = folder.finder


def _plan_load(torch: ModuleType) -> list[Edit]:
    unpickler, utils = sys.modules["torch._weights_only_unpickler"], sys.modules["torch._utils"]
    safe = _SafeGlobals(unpickler)
    stand_ins: dict[str, dict[str, object]] = {
        "_get_safe_globals": {"_marked_safe_globals_set": safe},
        "_get_user_allowed_globals": {"_marked_safe_globals_set": safe},
        "_safe_globals.__enter__": {"_add_safe_globals": safe.enter},
        "_safe_globals.__exit__": {"_remove_safe_globals": safe.exit},
    }
    edits: list[Edit] = [
        *(rebind_globals(own_function(unpickler, path), **it) for path, it in stand_ins.items()),
        WrapFunction(unpickler, "_add_safe_globals", safe.change),
        WrapFunction(unpickler, "_clear_safe_globals", safe.clear),
        WrapFunction(torch.hub, "_add_to_sys_path", _on_own_path),
    ]
    name, tensors = "_sparse_tensors_to_validate", ListPerThread()
    return edits + [
        SetAttribute(it, name, tensors) for it in (utils, unpickler) if name in vars(it)
    ]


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
    global _lock
    _lock = threading.RLock()
    _import_locks.clear()


after_fork(_renew_locks)

PATCHES = (
    Patch("torch_load", "torch", _plan_load),
    Patch("package_importer", "torch.package.package_importer", _plan_importer),
)
