"""What warm calls do in the library, counted in calls, since times are too noisy to assert."""

import sys
import threading

import torch

import torch_threadsafe_compile as library
from tests.harness import Gate, spawn_until
from torch_threadsafe_compile._mechanisms import threads
from torch_threadsafe_compile._proof.races.support import X

from .support import fresh


def calls_in_library(work):
    def note(frame, event, _argument):
        if event == "call" and threads.module_of(frame).startswith(library.__name__):
            calls.append(frame.f_code.co_qualname)

    calls = []
    threading.setprofile(note)
    sys.setprofile(note)
    work()
    sys.setprofile(None)
    threading.setprofile(None)
    return calls


def park_a_thread():
    gate = Gate()
    thread = threading.Thread(target=gate.park, daemon=True)
    thread.start()
    return lambda: (gate.open(), thread.join())


@fresh
def test_warm_calls_run_little_of_the_library():
    library.enable(strict=True)
    park_a_thread()
    for fullgraph, most in ((False, 0), (True, 4)):
        compiled = torch.compile(lambda x: x + 1, backend="eager", fullgraph=fullgraph)
        compiled(X), compiled(X)
        calls = calls_in_library(lambda compiled=compiled: compiled(X))
        assert len(calls) <= most, calls


@fresh
def test_a_thread_per_request_costs_no_more_beside_idle_threads():
    def request():
        thread = threading.Thread(target=lambda: (compiled(X), threads.single_threaded()))
        thread.start()
        thread.join()

    library.enable(strict=True)
    compiled, counts = torch.compile(lambda x: x + 1, backend="eager", fullgraph=True), []
    for idle in (1, 50):
        for _ in range(idle):
            gate = Gate()
            spawn_until(gate, gate.park)
        request()
        counts.append(len(calls_in_library(request)))
    assert counts[0] == counts[1]


@fresh
def test_single_threaded_follows_threads_that_come_and_go():
    library.enable(strict=True)
    assert threads.single_threaded()
    for end in [park_a_thread() for _ in range(3)]:
        assert not threads.single_threaded()
        end()
    assert threads.single_threaded()
