"""One call of a function, in this thread or another, and what came of it."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import torch

from ..interleaving import spawn
from .graphs import Tally, tallied
from .results import Leaves, leaves_of


class Call:
    """Only the thread that makes the call writes here. Others read once `future` is done."""

    def __init__(self, name: str, function: Callable[[], Any]) -> None:
        self.name, self._function = name, function
        self.graphs = Tally()
        self.leaves: Leaves = {}
        self.future: Future[Any] = Future()
        self.thread: threading.Thread | None = None

    def run(self) -> Any:
        __tracebackhide__ = True
        with tallied(self.graphs):
            result = self._function()
        self.leaves = leaves_of(result)
        return result

    def start(self, barrier: threading.Barrier | None = None) -> None:
        def run() -> None:
            self.thread = threading.current_thread()
            self.thread.name = f"check_threads {self.name}"
            if barrier:
                barrier.wait()
            self.run()

        self.future = spawn(run)

    def join(self) -> None:
        """A thread that is still ending would count as another thread in the next run."""
        if self.thread and self.future.done():
            self.thread.join()


def in_present_modes(function: Callable[[], Any]) -> Callable[[], Any]:
    """Give `function` this thread's grad mode, inference mode and autocast, wherever it runs."""
    grad, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    devices = {"cpu", getattr(torch.accelerator.current_accelerator(), "type", "cpu")}
    casts = {d: torch.get_autocast_dtype(d) for d in devices if torch.is_autocast_enabled(d)}
    caches_casts = torch.is_autocast_cache_enabled()

    def run() -> Any:
        __tracebackhide__ = True
        with contextlib.ExitStack() as modes:
            if inference:
                modes.enter_context(torch.inference_mode())
            modes.enter_context(torch.set_grad_enabled(grad))
            for device, dtype in casts.items():
                modes.enter_context(torch.autocast(device, dtype, cache_enabled=caches_casts))
            return function()

    return run


@contextlib.contextmanager
def switching_often() -> Iterator[None]:
    """Otherwise a short call is over before the next thread gets the GIL."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        yield
    finally:
        sys.setswitchinterval(before + 5e-7)  # Python rounds down to whole microseconds
