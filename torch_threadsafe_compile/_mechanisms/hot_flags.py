"""Spare warm calls the cost of reading a `threading.local` while no thread has a flag set."""

import threading
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from .edits import hide_from_dynamo


class HotFlags:
    """Switches the global through which `is_compiling` and the like read their module's flags.

    It is `values` while any thread has set a flag, and otherwise a plain object with all false.
    `lock` guards the switch.
    """

    def __init__(
        self, module: ModuleType, name: str, values: object, flags: Iterable[str], lock: Any
    ) -> None:
        self._globals, self._name, self._values, self._lock = vars(module), name, values, lock
        self._idle = type("Idle", (), dict.fromkeys(flags, False))
        self._set: set[tuple[str, int]] = set()
        self._applied = False

    def watching(self, flag: str, attribute: Any) -> property:
        """The same property, with writes that switch the global."""

        def write(module: ModuleType, value: object) -> None:
            key = flag, threading.get_ident()
            with self._lock:
                self._set.add(key)
                self._switch()
                attribute.fset(module, value)
                if value is False:
                    self._set.discard(key)
                    self._switch()

        hide_from_dynamo(write, with_callees=True)
        return property(attribute.fget, write)

    def _switch(self) -> None:
        if self._applied:
            self._globals[self._name] = self._values if self._set else self._idle

    def apply(self) -> None:
        with self._lock:
            self._applied = True
            self._switch()

    def undo(self) -> None:
        with self._lock:
            self._applied = False
            self._globals[self._name] = self._values
