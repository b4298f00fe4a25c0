"""Threads whose order is fixed by events, never by sleeps. This imports no torch."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
U = TypeVar("U")

PATIENCE = 240  # seconds; only a failure waits this long


def wait(event: threading.Event) -> None:
    if not event.wait(PATIENCE):
        raise TimeoutError("an event never came")


class Gate:
    """The first thread to call `park` stops there until the gate is opened."""

    def __init__(self) -> None:
        self.reached, self._opened = threading.Event(), threading.Event()

    def park(self) -> None:
        if not self.reached.is_set():
            self.reached.set()
            wait(self._opened)

    def open(self) -> None:
        self._opened.set()


def spawn(function: Callable[..., T], *args: Any) -> Future[T]:
    """Call `function` in a new daemon thread, so that one which hangs cannot block the exit."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def spawn_until(gate: Gate, function: Callable[..., T], *args: Any) -> Future[T]:
    """Start a thread, and return its future once it has reached the gate or ended."""
    future = spawn(function, *args)
    future.add_done_callback(lambda _: gate.reached.set())
    wait(gate.reached)
    return future


def spawn_parked(gate: Gate, function: Callable[..., T], *args: Any) -> Future[T]:
    """The same, for a thread that must stop at the gate, or nothing would overlap."""
    future = spawn_until(gate, function, *args)
    if future.done():
        raise RuntimeError(f"the thread never parked: {future.result()}")
    return future


def beside(gate: Gate, parked_work: Callable[[], T], work: Callable[[], U]) -> tuple[T, U]:
    """Run all of `work` in this thread while another is parked. Return both results."""
    future = spawn_parked(gate, parked_work)
    try:
        result = work()
    finally:
        gate.open()
    return future.result(PATIENCE), result
