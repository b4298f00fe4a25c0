"""A queue that is bounded in bytes and hands out items by number, whenever they were made."""

import itertools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from .._base.heartbeat import wait_for

T = TypeVar("T")


class Closed(Exception):
    """The run is stopping, for a reason that another thread has."""


class OrderedQueue(Generic[T]):
    """Producers `reserve` room and then `put`; the one consumer of each number `take`s it.

    Room is granted in the order of `numbers`. So the item that is needed next always has room,
    and items still being made count towards the bound. `_changed` guards every attribute.
    """

    def __init__(self, capacity: float = math.inf, numbers: Iterator[int] | None = None) -> None:
        self._capacity = capacity
        self._changed = threading.Condition()
        self._numbers = numbers or itertools.count()
        self._next = next(self._numbers, None)
        self._used = 0
        self._sizes: dict[int, int] = {}
        self._ready: dict[int, T] = {}
        self._closed = False

    def reserve(self, number: int, size: int) -> None:
        if size > self._capacity:
            raise ValueError(f"an item of {size} bytes can never fit in {self._capacity}")
        with self._changed:
            self._wait(lambda: number == self._next and self._used + size <= self._capacity)
            self._sizes[number] = size
            self._used += size
            self._next = next(self._numbers, None)
            self._changed.notify_all()

    def put(self, number: int, item: T) -> None:
        with self._changed:
            self._ready[number] = item
            self._changed.notify_all()

    def take(self, number: int) -> T:
        with self._changed:
            self._wait(lambda: number in self._ready)
            self._used -= self._sizes.pop(number, 0)
            self._changed.notify_all()
            return self._ready.pop(number)

    def take_all(self, numbers: range) -> list[T]:
        """Take all of these unreserved items or none. If all are ready, closing is no obstacle."""
        with self._changed:
            if not self._ready.keys() >= (wanted := set(numbers)):
                self._wait(lambda: self._ready.keys() >= wanted)
            return list(map(self._ready.pop, numbers))

    def close(self) -> None:
        """Make every wait, now or later, raise `Closed`."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    @property
    def fill(self) -> float:
        """The share of the capacity that finished items take up."""
        with self._changed:
            return sum(self._sizes.get(number, 0) for number in self._ready) / self._capacity

    def _wait(self, condition: Callable[[], bool]) -> None:
        wait_for(self._changed, lambda: self._closed or condition())
        if self._closed:
            raise Closed
