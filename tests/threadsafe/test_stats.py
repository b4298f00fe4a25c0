"""What `stats()`, the logger and the profiler show of waits and restarts."""

import json
import logging
import threading

import torch

import torch_threadsafe_compile as library
from tests.harness import PATIENCE, Gate
from torch_threadsafe_compile._mechanisms import counters
from torch_threadsafe_compile._proof.interleaving import spawn_parked
from torch_threadsafe_compile._proof.races.support import (
    X,
    backend_calling,
    on_waiting,
    traced_modules,
    while_parked,
)

from .support import fresh, library_log


@fresh
def test_a_wait_shows_in_stats_the_log_and_a_profile():
    library.enable(strict=True)
    assert library.stats() == {"waits": [], "restarts": [], "collisions": []}
    counters._LOGGED_SECONDS, log, gate, meanwhile = 0, library_log(), Gate(), []
    counters.log.setLevel(logging.INFO)

    def hold():
        threading.current_thread().name = "holder"
        traced_modules(gate.park)

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        holder = spawn_parked(gate, hold)
        on_waiting(lambda: (meanwhile.extend(library.stats()["waits"]), gate.open()))
        traced_modules()
    holder.result(PATIENCE)
    (wait,) = json.loads(json.dumps(library.stats()))["waits"]
    who = {"thread": "MainThread", "lock": "tracing and compiling", "holder": "holder", "count": 1}
    assert who.items() <= wait.items() and who.items() <= meanwhile[0].items()
    assert 0 < meanwhile[0]["seconds"] < wait["seconds"]
    assert "for the lock for tracing and compiling, held by 'holder'" in log.getvalue()
    names = {event.name for event in profile.events()}
    assert "torch_threadsafe_compile: waiting for the lock for tracing and compiling" in names


@fresh
def test_a_restart_is_counted_with_its_reason():
    library.enable(strict=True)
    settings = {"gain": 3}

    def scale(x):
        return x * settings["gain"]

    while_parked(
        lambda pause: torch.compile(scale, backend=backend_calling(pause))(X),
        lambda: settings.update(gain=5),
    )
    (restart,) = library.stats()["restarts"]
    assert "scale" in restart["function"] and "gain" in restart["reason"] and restart["count"] == 1


@fresh
def test_a_thread_for_each_request_does_not_fill_memory():
    counters._MOST_ROWS = 3
    for number in range(10):
        threading.current_thread().name = f"request {number}"
        with counters.waiting("a lock", []):
            pass
    counts = {wait["thread"]: wait["count"] for wait in library.stats()["waits"]}
    assert counts == {"request 0": 1, "request 1": 1, "request 2": 1, "(others)": 7}
