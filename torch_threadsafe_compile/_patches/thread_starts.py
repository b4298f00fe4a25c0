"""Who starts threads and pool tasks, and when they end, which other patches need to know.

A seed belongs to the thread or task that set it, and reaches those that it starts. Threads that
torch starts for itself are not the user's.
"""

import functools
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._mechanisms import module_copies, tasks, threads
from .._mechanisms.edits import WrapFunction, hide_from_dynamo
from .._mechanisms.wrappers import callers_of
from .._patch import Edit, Patch

_HELPER_MAKERS = ("torch._inductor", "torch._dynamo", "triton", "tqdm._monitor")


@functools.cache
def _makes_helpers(module: str) -> bool | None:
    """None for the standard library, which starts threads on its caller's behalf."""
    return None if threads.is_stdlib(module) else threads.is_within(module, _HELPER_MAKERS)


def _is_for_a_helper() -> bool:
    for frame in callers_of(threading.Thread, "start"):
        if (is_helper := _makes_helpers(threads.module_of(frame))) is not None:
            return is_helper
    return threading.current_thread() in threads.helpers


def _start(start: Callable[[], None], thread: threading.Thread, args: Any, kwargs: Any) -> None:
    if _is_for_a_helper():
        threads.helpers.add(thread)
    elif thread not in threads.helpers:
        threads.count_start()
        for action in threads.on_start:
            action()
    tasks.note_start(thread)
    module_copies.share_with(vars(thread)["_threadsafe_task"])
    start(*args, **kwargs)


def _end(delete: Callable[[], None], _thread: threading.Thread, _args: Any, _kwargs: Any) -> None:
    try:
        tasks.note_end()
    finally:
        delete()


def _plan(_torch: ModuleType) -> list[Edit]:
    hide_from_dynamo(_start, with_callees=True)
    return [
        WrapFunction(threading.Thread, "_delete", _end),
        WrapFunction(threading.Thread, "start", _start),
    ]


def _as_task(function: Callable[..., Any]) -> Callable[..., Any]:
    return tasks.for_pool(module_copies.sharing(function))


def _submit(submit: Callable[..., Any], executor: object, args: Any, kwargs: Any) -> Any:
    if type(executor).__name__ == "InterpreterPoolExecutor":  # its tasks share no torch with us
        return submit(*args, **kwargs)
    return submit(*map(_as_task, args[:1]), *args[1:], **kwargs)


def _plan_executor(executors: ModuleType) -> list[Edit]:
    return [WrapFunction(executors.ThreadPoolExecutor, "submit", _submit)]


def _with_task(method: Callable[..., Any], pool: object, args: Any, kwargs: Any) -> Any:
    if not isinstance(pool, sys.modules["multiprocessing.pool"].ThreadPool):
        return method(*args, **kwargs)
    if "func" in kwargs:
        return method(*args, **{**kwargs, "func": _as_task(kwargs["func"])})
    return _submit(method, pool, args, kwargs)


def _plan_thread_pool(pools: ModuleType) -> list[Edit]:
    submitters = ("apply_async", "_map_async", "imap", "imap_unordered")
    return [WrapFunction(pools.Pool, name, _with_task) for name in submitters]


PATCHES = (
    Patch("thread_starts", "torch", _plan),
    Patch("executor_tasks", "concurrent.futures.thread", _plan_executor, needs=("thread_starts",)),
    Patch("thread_pool_tasks", "multiprocessing.pool", _plan_thread_pool, needs=("thread_starts",)),
)
