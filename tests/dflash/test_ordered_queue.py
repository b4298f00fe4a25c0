import threading

import pytest

from dflash_reference._concurrency.ordered_queue import Closed, OrderedQueue
from tests.harness import PATIENCE, spawn, wait


def spawn_blocked(queue, function, *args):
    """Start a call, and return once it waits inside the queue."""
    blocked, condition_wait = threading.Event(), queue._changed.wait
    queue._changed.wait = lambda *timeout: (blocked.set(), condition_wait(*timeout))[1]
    future = spawn(function, *args)
    wait(blocked)
    return future


def test_a_producer_waits_until_its_bytes_fit():
    queue = OrderedQueue(100)
    queue.reserve(0, 60)
    assert queue.fill == 0
    queue.put(0, "first")
    second = spawn_blocked(queue, queue.reserve, 1, 41)
    assert queue.fill == 0.6
    assert queue.take(0) == "first"
    second.result(PATIENCE)


def test_a_later_item_cannot_take_the_room_of_an_earlier_one():
    queue = OrderedQueue(100)
    later = spawn_blocked(queue, queue.reserve, 1, 10)
    queue.reserve(0, 90)
    later.result(PATIENCE)
    queue.put(1, "second")
    queue.put(0, "first")
    assert [queue.take(0), queue.take(1)] == ["first", "second"]


def test_closing_frees_producers_and_consumers():
    queue = OrderedQueue(1)
    waiting = [
        spawn_blocked(queue, queue.reserve, 5, 1),
        spawn_blocked(queue, queue.take, 0),
    ]
    queue.close()
    assert [type(future.exception(PATIENCE)) for future in waiting] == [Closed, Closed]


def test_an_item_that_can_never_fit_is_refused():
    with pytest.raises(ValueError, match="never fit"):
        OrderedQueue(10).reserve(0, 11)
