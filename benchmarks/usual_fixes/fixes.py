"""The rows: ways to use torch.compile from several threads."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
import torch.fx._symbolic_trace
from torch import Tensor

import torch_threadsafe_compile

Function = Callable[[Tensor], Tensor]
Call = Callable[[int, bool], object]  # takes a number of rows, and whether to train

FIRST_ROWS, LATER_ROWS = 2, 3


class Stock:
    """Changes nothing. A fix is made in the main thread, before anything is compiled."""

    label = "Stock torch"

    def __init__(self, about_to_wait: Callable[[], None]) -> None:
        self._about_to_wait = about_to_wait
        self.install()

    def install(self) -> None:
        pass

    def compile(self, function: Function, **options: Any) -> Function:
        return torch.compile(function, **options)

    def warm_up(self, call: Call) -> None:
        pass

    def around(self) -> contextlib.AbstractContextManager[None]:
        """Entered for each compiled call, with its backward pass, and for each trace."""
        return contextlib.nullcontext()


class Lock(Stock):
    label = "A lock around compiled calls and traces"

    def install(self) -> None:
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def around(self) -> Iterator[None]:
        if not self._lock.acquire(blocking=False):
            self._about_to_wait()
            self._lock.acquire()
        try:
            yield
        finally:
            self._lock.release()


class WarmUp(Stock):
    label = "Warm-up: one shape, no gradients"

    def warm_up(self, call: Call) -> None:
        call(FIRST_ROWS, False)


class FullWarmUp(Stock):
    label = "Warm-up: every shape and mode"

    def warm_up(self, call: Call) -> None:
        for rows in (FIRST_ROWS, LATER_ROWS):
            call(rows, False)
            call(rows, True)


class SwappedModule(Stock):
    """FX's module gives way to one that has the same names, and a tracing flag for each thread."""

    label = "Swapping the module in `sys.modules`"

    def install(self) -> None:
        original, here = torch.fx._symbolic_trace, threading.local()

        class StandIn(ModuleType):
            _is_fx_tracing_flag = property(
                lambda _: getattr(here, "tracing", False),
                lambda _, tracing: setattr(here, "tracing", tracing),
            )

            def __getattr__(self, name: str) -> Any:
                return getattr(original, name)

        sys.modules[original.__name__] = torch.fx._symbolic_trace = StandIn(original.__name__)


class FlagPatch(Stock):
    """The best case for such a patch: the flag is per thread for every reader and writer."""

    label = "The flag patch alone"

    def install(self) -> None:
        others = torch_threadsafe_compile.status().keys() - {"fx_tracing_flag"}
        torch_threadsafe_compile.enable(strict=True, skip=others)


class ErrorOff(Stock):
    label = "`error_on_nested_fx_trace = False`"

    def around(self) -> contextlib.AbstractContextManager[None]:
        # For each call, since from torch 2.12 a worker does not see the main thread's config.
        torch._dynamo.config.error_on_nested_fx_trace = False
        return super().around()


class Uncompiled(Stock):
    """SDPA is fast without a compiler, so the threads need none. attention.py has the price."""

    label = "Per-block SDPA, nothing compiled"

    def compile(self, function: Function, **options: Any) -> Function:
        return function


class Library(Stock):
    label = "`enable()`"

    def install(self) -> None:
        torch_threadsafe_compile.enable(strict=True)


FIXES = {
    "stock": Stock,
    "lock": Lock,
    "warm-up": WarmUp,
    "full-warm-up": FullWarmUp,
    "swap": SwappedModule,
    "flag": FlagPatch,
    "error-off": ErrorOff,
    "sdpa": Uncompiled,
    "library": Library,
}
