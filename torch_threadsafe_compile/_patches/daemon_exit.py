"""The daemon threads that still run as Python exits (every release; Python before 3.13.8).

Python ends such a thread with `pthread_exit` when it next asks for the GIL. That unwinds torch's
C++ frames, which abort, or free Python objects without the GIL. Threads that wait for our locks
wake often, and so add to the risk. Now, after the last `atexit` handler, each daemon thread is
parked for good at its next line of Python. Later Pythons also hang them.
"""

import ctypes
import gc
import sys
import threading
import time
from types import GeneratorType, ModuleType

from .._mechanisms import tasks, threads
from .._mechanisms.block import Block
from .._mechanisms.edits import Actions, hide_from_dynamo
from .._mechanisms.exits import after_atexit
from .._mechanisms.stacks import frames_from, innermost_frames
from .._patch import Edit, NotNeeded, Patch

_STEP_SECONDS = 0.01
_MOST_SECONDS = 1.0  # well over the time between two wake-ups of a lock's waiter
_AT_RISK = (__name__.partition(".")[0], "torch._dynamo")
_parked: set[int] = set()
_is_on = False


class _Park(BaseException):
    """Python makes the instance in the thread that it is raised in, before any handler runs."""

    def __init__(self, *_args: object) -> None:
        (never := threading.Lock()).acquire()
        _parked.add(threading.get_ident())
        never.acquire()


def _park_daemon_threads() -> None:
    """A blocked thread cannot be parked, so wait only for those in our code or Dynamo's."""
    deadline = time.monotonic() + _MOST_SECONDS
    while _is_on and (running := _running()) and time.monotonic() < deadline:
        for thread in running:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(thread), ctypes.py_object(_Park)
            )
        time.sleep(_STEP_SECONDS)
        if running == _running() and not _any_at_risk(running):
            return


def _running() -> set[int]:
    """Threads that C++ started are left out, since it may wait for them to end."""
    return threads.started_by_python() - _parked - {threading.get_ident()}


def _any_at_risk(running: set[int]) -> bool:
    innermost = innermost_frames()
    frames = (frame for thread in running for frame in frames_from(innermost.get(thread)))
    modules = set(map(threads.module_of, frames)) - {tasks.__name__}  # beneath every pool's task
    return any(threads.is_within(module, _AT_RISK) for module in modules)


def _leave_blocks_open() -> None:
    """Python would close the blocks of daemon threads in this thread, where they raise."""
    if _any_at_risk(threads.started_by_python() - {threading.get_ident()}):
        for steps in gc.get_objects():
            if type(steps) is GeneratorType and steps.gi_code is Block._nested.__code__:
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(steps))


def _before_finalization() -> None:
    _park_daemon_threads()
    _leave_blocks_open()


def _switch(is_on: bool) -> None:
    global _is_on
    _is_on = is_on


def _plan(_torch: ModuleType) -> list[Edit]:
    if sys.version_info >= (3, 13, 8):
        raise NotNeeded("this Python hangs its daemon threads at exit")
    hide_from_dynamo(_Park.__init__, with_callees=True)
    return [Actions(lambda: _switch(True), lambda: _switch(False))]


after_atexit(_before_finalization)

PATCH = Patch("daemon_exit", "torch", _plan)
