"""Call a function once a module has been imported.

wrapt has such hooks, but its finder waits for the parent package while it holds Python's global
import lock. That deadlocks with a thread which is still importing the parent.
"""

import sys
import threading
from collections.abc import Callable, Iterable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ._mechanisms.edits import View


class ImportHook:
    def __init__(self, names: Iterable[str], callback: Callable[[ModuleType], None]) -> None:
        self._names, self._callback = frozenset(names), callback
        self._searches: set[tuple[int, str]] = set()  # another hook may ask all finders again

    def install(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        search = threading.get_ident(), name
        if name not in self._names or search in self._searches:
            return None
        self._searches.add(search)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._searches.discard(search)
        if spec is not None and spec.loader is not None:
            self._notify_after_loading(spec, spec.loader)
        return spec

    def _notify_after_loading(self, spec: Any, loader: Any) -> None:
        def exec_module(module: ModuleType) -> None:
            spec.loader = module.__loader__ = loader
            loader.exec_module(module)
            self._callback(module)

        spec.loader = View(loader, exec_module=exec_module)
