"""The executors that Python shuts down when the main thread returns (every release).

A thread that goes on and compiles gets "can't register atexit after shutdown" from importing them,
or "cannot schedule new futures after interpreter shutdown". It now does Inductor's jobs itself.
Other code's executors refuse jobs as before.
"""

import _thread
import functools
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from .._mechanisms.edits import Layer, WrapFunction, hide_from_dynamo
from .._mechanisms.threads import is_stdlib, is_within, module_of
from .._mechanisms.wrappers import callers_of
from .._patch import Edit, Patch, require


def _main_has_returned() -> bool:
    return bool(vars(threading)["_SHUTTING_DOWN"])


def _register(register: Callable[..., None], _self: None, args: Any, kwargs: Any) -> None:
    try:
        register(*args, **kwargs)
    except RuntimeError:
        if not is_within(str(getattr(args[0], "__module__", "")), ("concurrent.futures",)):
            raise
        args[0]()  # the module is now as if it had been imported in time


def _plan_imports(module: ModuleType) -> list[Edit]:
    require(module, "_SHUTTING_DOWN")
    return [WrapFunction(module, "_register_atexit", _register)]


def _submit(submit: Callable[..., Any], executor: Any, args: Any, kwargs: Any) -> Any:
    # Python 3.12.0 to 3.12.2 would queue the job, and only then fail to start a thread for it.
    if not (_main_has_returned() and _is_inductors(executor)):
        try:
            return submit(*args, **kwargs)
        except RuntimeError:
            if not (_main_has_returned() and _is_inductors(executor)):
                raise
    job, *arguments = args
    future = sys.modules["concurrent.futures"].Future()
    try:
        future.set_result(job(*arguments, **kwargs))
    except Exception as error:
        future.set_exception(error)
    return future


def _is_inductors(executor: object) -> bool:
    modules = map(module_of, callers_of(type(executor), "submit"))
    return is_within(next((m for m in modules if not is_stdlib(m)), ""), ("torch._inductor",))


@functools.cache
def _threads_still_start() -> bool:
    try:
        _thread.start_new_thread(int, ())
    except RuntimeError:
        return False
    return True


def _only_with_workers(pools: type, name: str) -> Layer:
    """Have a class method say that there is no pool of processes, once that cannot work."""

    def wrapper(use: Callable[..., Any], _class: type, args: Any, kwargs: Any) -> Any:
        if _main_has_returned() and layer.is_active():
            # Inductor's default pool is no executor, and goes on working if threads start.
            method = sys.modules["torch._inductor.config"].worker_start_method
            if method != "subprocess" or not _threads_still_start():
                return False
        return use(*args, **kwargs)

    layer = Layer(pools, name, wrapt.FunctionWrapper(vars(pools)[name], wrapper))
    return layer


def _plan_pools(async_compile: ModuleType) -> list[Edit]:
    require(threading, "_SHUTTING_DOWN")
    pools = require(async_compile, "AsyncCompile")
    require(pools, "use_process_pool")
    names = vars(pools).keys() & {"use_process_pool", "wait_process_pool_ready", "warm_pool"}
    executors = (
        sys.modules["concurrent.futures.thread"].ThreadPoolExecutor,
        sys.modules["concurrent.futures.process"].ProcessPoolExecutor,
    )
    hide_from_dynamo(_main_has_returned, _is_inductors)
    return [
        *(WrapFunction(executor, "submit", _submit) for executor in executors),
        *(_only_with_workers(pools, name) for name in names),
    ]


PATCHES = (
    Patch("imports_after_main", "threading", _plan_imports),
    Patch("pools_after_main", "torch._inductor.async_compile", _plan_pools),
)
