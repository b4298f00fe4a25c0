"""The state of Python's `random`, which Dynamo restores after a compile (every release).

Other threads draw the same numbers twice. With other threads about there is now no restore. The
compile draws from a copy of the generator instead, wherever it runs code that may draw. From 2.12
the restore is in C++, and comes after every frame that Dynamo looks at, so we swallow that call.
"""

import contextlib
import copy
import random
import sys
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from .._mechanisms import threads
from .._mechanisms.code_swap import rebind_globals, uses_global
from .._mechanisms.dynamo_callback import WrapCallback
from .._mechanisms.edits import View, WrapFunction, hide_from_dynamo
from .._mechanisms.overlay import pop_overlay, push_overlay
from .._mechanisms.wrappers import own_function
from .._patch import Edit, Patch, require

_SHARED: random.Random = vars(random)["_inst"]


class _Copy(threading.local):
    """The generator that this thread's compile draws from, if other threads exist."""

    generator: random.Random | None = None
    is_laid_over = False


_copy = _Copy()


class _StandIn:
    """For a function of `random`. One that outlives the compile, by an import, is the real one."""

    def __init__(self, name: str) -> None:
        self.__name__, self.__self__ = name, _SHARED

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(_copy.generator or _SHARED, self.__name__)(*args, **kwargs)


_STAND_INS = {
    name: _StandIn(name)
    for name in random.__all__
    if getattr(getattr(random, name), "__self__", None) is _SHARED
}


def _with_a_copy(compile_: Callable[..., Any], _self: None, args: Any, kwargs: Any) -> Any:
    earlier = _copy.generator
    if not threads.single_threaded():
        _copy.generator = copy.copy(earlier or _SHARED)
    try:
        return compile_(*args, **kwargs)
    finally:
        _copy.generator = earlier


def _drawing_from_copy(run: Callable[..., Any], _self: object, args: Any, kwargs: Any) -> Any:
    """Not for the whole compile, since Dynamo knows the real functions by their identity."""
    if not _copy.generator or _copy.is_laid_over:
        return run(*args, **kwargs)
    with contextlib.ExitStack() as undo:
        undo.callback(setattr, _copy, "is_laid_over", False)
        _copy.is_laid_over = True
        for name, stand_in in _STAND_INS.items():
            push_overlay(random, name, stand_in)
            undo.callback(pop_overlay, random, name, stand_in)
        return run(*args, **kwargs)


def _example_from_copy(trace_call: Callable[..., Any], _self: None, args: Any, kwargs: Any) -> Any:
    """Dynamo calls a traced function of `random` for an example, and keeps it for run time."""
    translator, function, *rest = args
    if not _copy.generator or getattr(function, "__self__", None) is not _SHARED:
        return trace_call(*args, **kwargs)
    stand_in, calls = _STAND_INS[function.__name__], translator.output.random_calls
    try:
        return trace_call(translator, stand_in, *rest, **kwargs)
    finally:
        calls[:] = [(function, *call[1:]) if call[0] is stand_in else call for call in calls]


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
    sole_thread = threads.SoleThread()
    try:
        yield
    finally:
        if not sole_thread.is_still_alone():
            _SETSTATE.swallow_next()


def _restore_if_alone(saved: tuple[threads.SoleThread, Any]) -> None:
    if saved[0].is_still_alone():
        random.setstate(saved[1])


def _plan(convert_frame: ModuleType) -> list[Edit]:
    def dynamo(name: str) -> ModuleType:
        return sys.modules[f"torch._dynamo.{name}"]

    graph_class = require(dynamo("output_graph"), "OutputGraph")
    hide_from_dynamo(_SwallowedCalls.__call__, _StandIn.__call__, with_callees=True)
    edits: list[Edit] = [
        WrapFunction(convert_frame, "_compile", _with_a_copy),
        WrapFunction(dynamo("variables.user_defined"), "call_random_fn", _example_from_copy),
        WrapFunction(graph_class, "call_user_compiler", _drawing_from_copy),
        WrapFunction(dynamo("utils"), "run_node", _drawing_from_copy),
        WrapFunction(dynamo("variables.nn_module"), "initialize_lazy_module", _drawing_from_copy),
        WrapFunction(
            dynamo("variables.functions"), "invoke_and_store_as_constant", _drawing_from_copy
        ),
    ]
    restore = own_function(convert_frame, "trace_frame", "preserve_global_state.<locals>._fn")
    if not uses_global(restore, "random"):
        return [*edits, WrapCallback(convert_frame, _without_restore)]
    view = View(
        random,
        getstate=lambda: (threads.SoleThread(), random.getstate()),
        setstate=_restore_if_alone,
    )
    return [*edits, rebind_globals(restore, random=view)]


PATCH = Patch(
    "python_random", "torch._dynamo.convert_frame", _plan, emulates=True, needs=("thread_starts",)
)
