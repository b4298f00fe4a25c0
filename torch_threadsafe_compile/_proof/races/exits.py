"""Daemon threads that are inside torch as the process exits."""

import ctypes
import faulthandler
import gc
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

from ..interleaving import PATIENCE, wait
from . import Requirement, race
from .support import X

_FORK = Requirement("Linux", lambda: sys.platform == "linux")


def exit_code_after(program: Callable[[], object]) -> int:
    """Run it in a child, which then exits as when the main thread returns."""
    faulthandler.cancel_dump_traceback_later()  # or the child would wait for its thread
    if not (child := os.fork()):
        try:
            signal.alarm(PATIENCE)
            gc.freeze()  # or the exit takes seconds
            program()
            ctypes.pythonapi.Py_Exit(0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def poll_for_good(reached: threading.Event) -> None:
    while True:
        reached.set()
        threading.Event().wait(0.001)


def during_finalization(action: Callable[[], object]) -> None:
    """Python calls it once daemon threads may no longer run, as it flushes `sys.stdout`."""

    class Output:
        closed = False

        def flush(self) -> None:
            if sys.is_finalizing() and not self.closed:
                self.closed = True
                action()

    sys.stdout = Output()


@race("daemon_exit", "the exit crashed", needs=_FORK, slow=True)
def exit_during_a_compile() -> None:
    from torch.utils._python_dispatch import TorchDispatchMode

    class InsideAnOperator(TorchDispatchMode):
        def __torch_dispatch__(self, *_args: Any, **_kwargs: Any) -> None:
            poll_for_good(reached)

    def backend(_graph: object, _inputs: object) -> Any:
        with InsideAnOperator():  # type: ignore[no-untyped-call]
            return X + 1

    def program() -> None:
        compiled = torch.compile(lambda x: x + 1, backend=backend)
        threading.Thread(target=compiled, args=(X,), daemon=True).start()
        wait(reached)
        during_finalization(lambda: threading.Event().wait(0.1))  # no thread can signal by then

    reached = threading.Event()
    assert (code := exit_code_after(program)) == 0, f"the exit crashed with code {code}"
