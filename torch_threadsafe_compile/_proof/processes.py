"""Call a function in a process where torch is unpatched and unused. This imports no torch."""

import contextlib
import faulthandler
import multiprocessing
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from .._environment import SWITCH
from .interleaving import PATIENCE

T = TypeVar("T")

CAN_FORK = sys.platform == "linux"
# Imported once, by the server that the processes are forked from.
PRELOAD = ["torch", "torch._dynamo", "torch._inductor.compile_fx", "torch.export._trace"]

# A child gets our `sys.path` only once it runs. Until then, a `profile.py` in the current folder
# would be imported in place of Python's.
_CLEAN_START = {SWITCH: "0", "PYTHONSAFEPATH": "1"}
NO_NUMPY = "Failed to initialize NumPy"  # torch's warning; no race needs NumPy
_MOST_PROCESSES = 8
_environment_lock = threading.Lock()


class ChildFailed(Exception):
    """Holds the child's traceback, or says that it hung or crashed."""


def in_fresh_process(
    function: Callable[..., T],
    *args: Any,
    patience: float = 2 * PATIENCE,
    new_interpreter: bool = False,
) -> T:
    """Return the result of a module-level function.

    A forked process has torch imported already, but sees no GPU, since CUDA does not survive a
    fork. A `new_interpreter` sees the GPUs, and has imported nothing.
    """
    forks = CAN_FORK and not new_interpreter
    context: Any = multiprocessing.get_context("forkserver" if forks else "spawn")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_child, args=(sender, patience, function, args))
    if forks:
        start_fork_server()
        child.start()
    else:
        _start_resource_tracker()
        with _environment({}):
            child.start()
    sender.close()
    try:
        failure, result = receiver.recv()
    except EOFError:
        child.join()
        raise ChildFailed(_describe_death(child.exitcode, patience)) from None
    child.join()
    if failure:
        raise ChildFailed(failure)
    return cast(T, result)


def usable_cores() -> int:
    """How many processes to run at once."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(cores, _MOST_PROCESSES)


def start_fork_server() -> None:
    """Return at once, while the server imports torch."""
    _start_resource_tracker()
    with _environment({"CUDA_VISIBLE_DEVICES": "", "PYTHONWARNINGS": f"ignore:{NO_NUMPY}"}):
        multiprocessing.forkserver.set_forkserver_preload(PRELOAD)
        multiprocessing.forkserver.ensure_running()


def _start_resource_tracker() -> None:
    """It removes the semaphores that children leave as they end abruptly, and need not say so."""
    if os.name == "posix":
        with _environment({"PYTHONWARNINGS": "ignore"}):
            multiprocessing.resource_tracker.ensure_running()


@contextlib.contextmanager
def _environment(changes: dict[str, str]) -> Iterator[None]:
    """multiprocessing can give a process no environment but this one's."""
    changes = _CLEAN_START | changes
    with _environment_lock:
        before = {name: os.environ[name] for name in changes if name in os.environ}
        os.environ.update(changes)
        try:
            yield
        finally:
            for name in changes:
                del os.environ[name]
            os.environ.update(before)


def _child(sender: Any, patience: float, function: Callable[..., Any], args: Any) -> None:
    os.environ.pop("PYTHONSAFEPATH", None)  # scripts that it runs may import their neighbours
    faulthandler.enable()
    faulthandler.dump_traceback_later(patience, exit=True)
    try:
        sender.send((None, function(*args)))
    except BaseException:
        sender.send((traceback.format_exc(), None))
    os._exit(0)  # a failed race may have left threads parked


def _describe_death(exit_code: int, patience: float) -> str:
    if exit_code < 0:
        return f"the process crashed: {signal.strsignal(-exit_code)}"
    if exit_code == 1:  # faulthandler's
        return f"the process hung for {patience:.0f} s, or could not start"
    return f"the process crashed with exit code {exit_code}"
