"""The state of Python's `random`, which Dynamo restores after a compile (every release).

Other threads draw the same numbers twice. From 2.12 the restore is in C++, and comes after every
frame that Dynamo looks at, however long that waited for the lock. With other threads about we
swallow that call, and make a restore of our own around the compile itself.
"""

import contextlib
import random
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from .._mechanisms import threads
from .._mechanisms.code_swap import rebind_globals
from .._mechanisms.dynamo_callback import WrapCallback
from .._mechanisms.edits import View, WrapFunction, hide_from_dynamo
from .._mechanisms.saved_state import restoring, saving
from .._mechanisms.wrappers import own_function
from .._patch import Edit, Patch, torch_release

_RANDOM = View(random, **saving(random, "getstate"), **restoring(random, "setstate"))


class _SwallowedCalls:
    """Stands in for `random.setstate`, only from a callback's end until the call that follows.

    Dynamo knows the real function by its identity. `_lock` guards both attributes.
    """

    def __init__(self) -> None:
        self._real: Any = random.setstate
        self.forget_threads()

    def forget_threads(self) -> None:
        self._lock, self._threads = threading.RLock(), set[int]()

    def swallow_next(self) -> None:
        with self._lock:
            if random.setstate is not self:
                self._real, random.setstate = random.setstate, self  # type: ignore[assignment]
            self._threads.add(threading.get_ident())

    def __call__(self, state: Any) -> None:
        with self._lock:
            if threading.get_ident() not in self._threads:
                self._real(state)
            self._threads.discard(threading.get_ident())
            if not self._threads and random.setstate is self:
                random.setstate = self._real


_SETSTATE = _SwallowedCalls()
threads.after_fork(_SETSTATE.forget_threads)


@contextlib.contextmanager
def _without_restore(_frame: object) -> Iterator[None]:
    alone, starts = threads.single_threaded(), threads.starts()
    try:
        yield
    finally:
        if not alone or starts != threads.starts() or not threads.single_threaded():
            _SETSTATE.swallow_next()


def _with_own_restore(compile_: Callable[..., Any], _self: None, args: Any, kwargs: Any) -> Any:
    state = _RANDOM.getstate()
    try:
        return compile_(*args, **kwargs)
    finally:
        _RANDOM.setstate(state)


def _plan(convert_frame: ModuleType) -> list[Edit]:
    if torch_release() < (2, 12):
        restore = own_function(convert_frame, "trace_frame", "preserve_global_state.<locals>._fn")
        return [rebind_globals(restore, random=_RANDOM)]
    hide_from_dynamo(_SwallowedCalls.__call__, with_callees=True)
    return [
        WrapFunction(convert_frame, "_compile", _with_own_restore),
        WrapCallback(convert_frame, _without_restore),
    ]


PATCH = Patch("python_random", "torch._dynamo.convert_frame", _plan, emulates=True)
