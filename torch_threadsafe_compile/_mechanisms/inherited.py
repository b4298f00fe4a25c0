"""State that belongs to one thread, and to autograd's device threads while they work for it."""

import atexit
import ctypes
import functools
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from .edits import hide_from_dynamo

T = TypeVar("T")
_KEY = "torch_threadsafe_compile"


class _Owner:
    """Ends with its thread's Python state, which is before `join` returns."""

    last_ended_at = float("-inf")

    def __init__(self) -> None:
        self.values: dict[object, Any] = {}
        self.keys = {_KEY}
        # Held here, since the main thread's owner outlives the module's globals.
        self._now, self._get_ident, self._get_pid = time.monotonic, threading.get_ident, os.getpid
        self._is_finalizing = sys.is_finalizing
        self._thread = threading.get_ident(), os.getpid()
        self._remove = getattr(sys.modules["torch"]._C, "_remove_obj_from_tls", None)  # from 2.13

    def __del__(self) -> None:
        is_own_thread = self._thread == (self._get_ident(), self._get_pid())
        if is_own_thread and not self._is_finalizing():
            self.values.clear()  # C++ may hold the dict until after the next thread has begun
        # Left in C++, the objects are freed later, which aborts a process that is ending by then.
        if self._remove is None:
            type(self).last_ended_at = self._now()
        elif is_own_thread:
            for key in self.keys:
                self._remove(key)


@atexit.register
def _let_threads_finish() -> None:
    time.sleep(max(_Owner.last_ended_at + 0.05 - time.monotonic(), 0))


_here = threading.local()


def _owner() -> _Owner:
    if not hasattr(_here, "owner"):
        _here.owner = _Owner()
    owner: _Owner = _here.owner
    return owner


def stash(key: str, value: object) -> None:
    """Put an object in torch's own thread-local state, which a backward pass takes along."""
    _owner().keys.add(key)
    incref_tls_object(value)
    sys.modules["torch"]._C._stash_obj_in_tls(key, value)


def incref_tls_object(value: object) -> None:
    """To 2.11, torch takes no reference to what it stashes, yet drops one when the thread ends."""
    if _stash_steals_reference():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


@functools.cache
def _stash_steals_reference() -> bool:
    key, probe = f"{_KEY}.probe", object()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(probe))
    references = sys.getrefcount(probe)
    _owner().keys.add(key)
    sys.modules["torch"]._C._stash_obj_in_tls(key, probe)
    return sys.getrefcount(probe) == references


class Inherited(Generic[T]):
    def __init__(self, make: Callable[[], T]) -> None:
        self._make, self._torch_c = make, sys.modules["torch"]._C
        hide_from_dynamo(Inherited.get, Inherited.peek, with_callees=True)

    def get(self) -> T:
        if self._torch_c._is_key_in_tls(_KEY):
            values = self._torch_c._get_obj_in_tls(_KEY)
        else:
            stash(_KEY, values := _owner().values)
        if self not in values:
            values[self] = self._make()
        value: T = values[self]
        return value

    def peek(self) -> T | None:
        """The value if there is one already."""
        if not self._torch_c._is_key_in_tls(_KEY):
            return None
        value: T | None = self._torch_c._get_obj_in_tls(_KEY).get(self)
        return value
