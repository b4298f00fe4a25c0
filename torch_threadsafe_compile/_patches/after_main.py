"""The executors that Python shuts down when the main thread returns (every release).

A thread that goes on and compiles gets "can't register atexit after shutdown" from importing them,
or "cannot schedule new futures after interpreter shutdown". Inductor's jobs now run without them.
Other code's executors refuse jobs as before.
"""

import _thread
import functools
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from types import ModuleType
from typing import Any

from .._mechanisms.edits import FunctionWrapper, Layer, WrapFunction, hide_from_dynamo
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
    """This cannot wait for torch, whose own import needs it."""
    return [WrapFunction(module, "_register_atexit", _register)]


class _Job(Future[Any]):
    """Runs once: in a thread that is started for it, or else in the first to ask for its result."""

    def __init__(self, work: Callable[[], Any]) -> None:
        super().__init__()
        self._work, self._taken = work, threading.Lock()

    def run(self) -> None:
        if self._taken.acquire(blocking=False) and self.set_running_or_notify_cancel():
            try:
                self.set_result(self._work())
            except BaseException as error:
                self.set_exception(error)

    def run_in_background(self, workers: threading.Semaphore) -> None:
        def run_when_free() -> None:
            with workers:
                self.run()

        if _threads_still_start():
            threading.Thread(target=run_when_free, name="inductor-job", daemon=True).start()

    def result(self, timeout: float | None = None) -> Any:
        self.run()
        return super().result(timeout)


def _submit(submit: Callable[..., Any], executor: Any, args: Any, kwargs: Any) -> Any:
    # Python 3.12.0 to 3.12.2 would queue the job, and only then fail to start a thread for it.
    if not (submitter := _late_part_of_inductor(executor)):
        try:
            return submit(*args, **kwargs)
        except RuntimeError:
            if not (submitter := _late_part_of_inductor(executor)):
                raise
    job = _Job(functools.partial(*args, **kwargs))
    if submitter == "torch._inductor.async_compile":  # it holds a file lock that the job needs
        workers = threading.Semaphore(executor._max_workers)
        job.run_in_background(vars(executor).setdefault("_threadsafe_workers", workers))
    else:
        job.run()
    return job


def _late_part_of_inductor(executor: object) -> str | None:
    """The module that submits a job, if it is Inductor's and the main thread has returned."""
    if not _main_has_returned():
        return None
    modules = map(module_of, callers_of(type(executor), "submit"))
    module = next((m for m in modules if not is_stdlib(m)), "")
    return module if is_within(module, ("torch._inductor",)) else None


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

    layer = Layer(pools, name, FunctionWrapper(vars(pools)[name], wrapper))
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
    hide_from_dynamo(_late_part_of_inductor, with_callees=True)
    return [
        *(WrapFunction(executor, "submit", _submit) for executor in executors),
        *(_only_with_workers(pools, name) for name in names),
    ]


PATCHES = (
    Patch("imports_after_main", "threading", _plan_imports),
    Patch("pools_after_main", "torch._inductor.async_compile", _plan_pools),
)
