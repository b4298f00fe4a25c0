"""Per-thread state on an object that threads share."""

import threading
import weakref
from collections.abc import Iterator
from typing import Any

from .edits import hide_from_dynamo


class AttributePerThread:
    """An instance attribute. It writes through, so a call under way survives apply and undo."""

    def __init__(self, name: str) -> None:
        self._name, self._per_thread = name, threading.local()
        hide_from_dynamo(AttributePerThread.__get__, AttributePerThread.__set__, with_callees=True)

    def __get__(self, instance: object, _owner: type | None = None) -> object:
        if instance is None:
            return self
        try:
            return self._per_thread.values[instance]
        except (AttributeError, KeyError):
            return vars(instance).get(self._name)

    def __set__(self, instance: object, value: object) -> None:
        if not hasattr(self._per_thread, "values"):
            self._per_thread.values = weakref.WeakKeyDictionary()
        self._per_thread.values[instance] = vars(instance)[self._name] = value


class ListPerThread:
    """Stands for a list or deque that is empty between uses. Unlike a `local`, it can be copied."""

    def __init__(self) -> None:
        self._by_thread: dict[int, list[Any]] = {}

    def append(self, item: object) -> None:
        self._by_thread.setdefault(threading.get_ident(), []).append(item)

    def pop(self) -> Any:
        item = self._mine().pop()
        if not self:
            self.clear()
        return item

    def clear(self) -> None:
        self._by_thread.pop(threading.get_ident(), None)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._mine())

    def __len__(self) -> int:
        return len(self._mine())

    def _mine(self) -> list[Any]:
        return self._by_thread.get(threading.get_ident(), [])
