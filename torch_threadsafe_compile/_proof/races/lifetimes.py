"""What ends while a thread still needs it: Dynamo's caches, and the main thread."""

import gc
import sys
import threading
from collections.abc import Callable
from types import FrameType

import torch

from ..interleaving import PATIENCE, spawn
from . import race
from .support import Counting, Pause, X, while_parked


def pause_in_a_guard(pause: Pause) -> None:
    """This thread will pause in the next guard that Dynamo wrote in Python."""

    def on_event(frame: FrameType, event: str, _argument: object) -> None:
        if event == "call" and frame.f_code.co_name == "guard":
            sys.setprofile(None)
            pause()

    sys.setprofile(on_event)


def and_reuse_memory(free: Callable[[], object]) -> object:
    free()
    gc.collect()
    return [b"\xff" * size for size in range(16, 2048, 8) for _ in range(40)]


@race("reset", "crashed|Cannot clear callbacks")
def reset_beside_calls() -> None:
    from torch._dynamo.callback import CallbackTrigger, callback_handler

    backend = Counting()
    scale = torch.compile(lambda x: x * 2, backend=backend, dynamic=True)
    scale(X)
    scale(X.double())

    def call(pause: Pause) -> None:
        pause_in_a_guard(pause)
        assert torch.equal(scale(X), X * 2)

    while_parked(call, lambda: and_reuse_memory(torch._dynamo.reset))
    compiles = len(backend.compiles)
    scale(X.double())
    assert len(backend.compiles) == compiles + 1, "an entry outlived the reset"

    def compile_backward(pause: Pause) -> None:
        with callback_handler.install_callbacks(CallbackTrigger.LAZY_BACKWARD, "0/0"):
            pause()

    while_parked(compile_backward, torch._dynamo.reset)


def return_from_main() -> None:
    """Do what Python does when the main thread returns, short of waiting for the others."""
    vars(threading)["_SHUTTING_DOWN"] = True
    for call in reversed(vars(threading)["_threading_atexits"]):
        call()


@race("imports_after_main", "can't register atexit after shutdown")
def import_the_executors_after_main_has_returned() -> None:
    import importlib

    for name in ("concurrent.futures.thread", "concurrent.futures.process"):
        sys.modules.pop(name, None)
    return_from_main()
    for name in ("concurrent.futures.thread", "concurrent.futures.process"):
        spawn(importlib.import_module, name).result(PATIENCE)


@race("pools_after_main", "cannot schedule new futures")
def build_kernels_after_main_has_returned() -> None:
    from torch._inductor import config
    from torch._inductor.async_compile import AsyncCompile

    def build(number: int) -> int:
        def job() -> int:
            assert file_lock.acquire(timeout=PATIENCE)
            return number

        with config.patch(compile_threads=2), (file_lock := threading.Lock()):
            future = AsyncCompile.submit(job)
        return int(future.result())

    def has_processes() -> bool:
        with config.patch(compile_threads=2, worker_start_method="fork"):
            return bool(AsyncCompile.use_process_pool())

    assert build(1) == 1
    return_from_main()
    assert spawn(build, 2).result(PATIENCE) == 2
    assert not spawn(has_processes).result(PATIENCE)
