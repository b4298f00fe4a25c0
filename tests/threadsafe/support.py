import io
import logging
import sys
import threading

import pytest
import torch
from torch import nn

import torch_threadsafe_compile as library
from tests.harness import PATIENCE, ChildFailed, Gate, beside, in_fresh_process, spawn_until
from torch_threadsafe_compile._mechanisms.patient_lock import PatientLock
from torch_threadsafe_compile._patches import PATCHES, cuda_capture

X = torch.linspace(-1, 1, 8).reshape(2, 4)
FX_ERROR = "using FX to symbolically trace a dynamo-optimized function"


class Pausing(nn.Module):
    def __init__(self, pause=lambda: None):
        super().__init__()
        self.first, self.second, self.pause = nn.Linear(4, 4), nn.Linear(4, 4), pause

    def forward(self, x):
        x = self.first(x)
        self.pause()
        return self.second(x)


def traced_modules(pause=lambda: None):
    graph = torch.fx.symbolic_trace(Pausing(pause)).graph
    return [node.target for node in graph.nodes if node.op == "call_module"]


def backend_calling(hook):
    def backend(graph, _inputs):
        hook()
        return graph.forward

    return backend


def on_waiting(action):
    """Call `action` in any thread that is about to wait for one of the library's locks."""
    wait_for_lock, wait_for_device = PatientLock._wait, cuda_capture._Gate._wait

    def before_lock(lock, may_share):
        if lock._depths:
            action()
        wait_for_lock(lock, may_share)

    def before_device(gate, others):
        if others():
            action()
        wait_for_device(gate, others)

    PatientLock._wait, cuda_capture._Gate._wait = before_lock, before_device


def count_waiting_as_reached(gate):
    """A thread that must wait for its turn has come as far as it can."""
    on_waiting(gate.reached.set)


def forbid_waiting():
    on_waiting(lambda: pytest.fail("had to wait for another thread"))


def library_log():
    log = io.StringIO()
    logging.getLogger("torch_threadsafe_compile").addHandler(logging.StreamHandler(log))
    return log


class Counting:
    """A backend that counts its compiles, and the runs of what it compiled."""

    def __init__(self, on_compile=lambda: None, on_run=lambda: None):
        self.compiles, self.runs = [], []
        self._on_compile, self._on_run = on_compile, on_run

    def __call__(self, graph, _inputs):
        self.compiles.append(graph)
        self._on_compile()

        def run(*args):
            self.runs.append(threading.get_ident())
            self._on_run()
            return graph.forward(*args)

        return run


def compile_cold(pause):
    return torch.compile(lambda x: x + 1, backend=backend_calling(pause))(X)


def export(pause):
    return torch.export.export(Pausing(pause), (X,), strict=False)


def while_parked(parked_work, work):
    """Return the result of `work`, run while another thread is inside `parked_work(pause)`."""
    gate = Gate()
    return beside(gate, lambda: parked_work(gate.park), work)[1]


def first_in_first_out(first, second):
    """Start `second` while `first` is parked, then let them finish in the order they began."""
    first_gate, second_gate = Gate(), Gate()
    first_future = spawn_until(first_gate, first, first_gate.park)
    count_waiting_as_reached(second_gate)
    second_future = spawn_until(second_gate, second, second_gate.park)
    first_gate.open()
    first_result = first_future.result(PATIENCE)
    second_gate.open()
    return first_result, second_future.result(PATIENCE)


def overlap_at(owner, name, work):
    """Overlap two calls of `work` at a function of torch's that lies outside any other turn."""
    here, function = threading.local(), getattr(owner, name)

    def pause_first(*args, **kwargs):
        here.pause()
        return function(*args, **kwargs)

    def run(pause):
        here.pause = pause
        return work()

    setattr(owner, name, pause_first)
    results = first_in_first_out(run, run)
    setattr(owner, name, function)
    return results


def states():
    return {patch["state"] for patch in library.status().values()}


def snapshot():
    """Everything that a patch could have touched, by identity."""
    names = {patch.module for patch in PATCHES} | {"torch.utils._config_module", "torch._C"}
    names |= {"_frozen_importlib", "builtins", "math", "random", "threading"}
    modules = [sys.modules[name] for name in names if name in sys.modules]
    classes = [item for module in modules for item in vars(module).values() if type(item) is type]
    classes = [cls for cls in classes if not cls.__module__.startswith(library.__name__)]
    return {
        (owner, name): (id(type(owner)), id(value), id(getattr(value, "__code__", None)))
        for owner in [*modules, *classes, nn.Module]
        for name, value in vars(owner).items()
        if callable(value) or "lock" in name or "thread" in name
        if not name.startswith("_threadsafe_")  # swapped code that is under way still needs them
    }


def check_race(race, patch, symptom):
    """The race is harmless with the library, and shows `symptom` with this one patch left out."""
    if in_fresh_process(_run_race, race, [])[patch]["state"] == "not needed":
        return
    with pytest.raises(ChildFailed, match=symptom):
        in_fresh_process(_run_race, race, [patch])


def _run_race(race, left_out):
    library.enable(strict=True, skip=left_out)
    race()
    return library.status()


def fresh(test):
    """Run a test's body in a process of its own, since it changes torch for the whole process."""
    body_name = test.__qualname__ = f"_body_of_{test.__name__}"
    test.__globals__[body_name] = test

    def in_own_process():
        in_fresh_process(test)

    return in_own_process
