import threading

import pytest

from dflash_reference._runtime.channel import Channel, Closed
from tests.harness import PATIENCE, spawn, wait


def spawn_blocked(channel, function, *args):
    """Start a call, and return once it waits inside the channel."""
    blocked, condition_wait = threading.Event(), channel._changed.wait
    channel._changed.wait = lambda *timeout: (blocked.set(), condition_wait(*timeout))[1]
    future = spawn(function, *args)
    wait(blocked)
    return future


def test_a_producer_waits_until_its_bytes_fit():
    channel = Channel(100)
    channel.reserve(0, 60)
    assert channel.fill == 0
    channel.put(0, "first")
    second = spawn_blocked(channel, channel.reserve, 1, 41)
    assert channel.fill == 0.6
    assert channel.take(0) == "first"
    second.result(PATIENCE)


def test_a_later_item_cannot_take_the_room_of_an_earlier_one():
    channel = Channel(100)
    later = spawn_blocked(channel, channel.reserve, 1, 10)
    channel.reserve(0, 90)
    later.result(PATIENCE)
    channel.put(1, "second")
    channel.put(0, "first")
    assert [channel.take(0), channel.take(1)] == ["first", "second"]


def test_closing_frees_producers_and_consumers():
    channel = Channel(1)
    waiting = [
        spawn_blocked(channel, channel.reserve, 5, 1),
        spawn_blocked(channel, channel.take, 0),
    ]
    channel.close()
    assert [type(future.exception(PATIENCE)) for future in waiting] == [Closed, Closed]


def test_an_item_that_can_never_fit_is_refused():
    with pytest.raises(ValueError, match="never fit"):
        Channel(10).reserve(0, 11)
