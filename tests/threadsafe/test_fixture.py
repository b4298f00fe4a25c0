"""The `check_threads` fixture. A process's first export is slow, so a test has several cases."""

import collections
import contextlib
import dataclasses
import enum
import functools
import io
import itertools
import math
import sys
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo.output_graph import OutputGraph
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

import torch_threadsafe_compile as library
from tests.harness import ROOT, in_fresh_process, run_script
from torch_threadsafe_compile._proof.interleaving import PATIENCE
from torch_threadsafe_compile._proof.races.support import (
    Counting,
    X,
    first_in_first_out,
    on_waiting,
    traced_modules,
)
from torch_threadsafe_compile._proof.user_code import graphs, parked
from torch_threadsafe_compile._proof.user_code.check import Check
from torch_threadsafe_compile._proof.user_code.results import differences, leaves_of
from torch_threadsafe_compile._proof.user_code.settings import Settings, check_has_run
from torch_threadsafe_compile.testing import check_threads as check_threads

from .support import fresh, library_log

PLUGIN = "torch_threadsafe_compile.testing"
REMEDY = "TORCH_THREADSAFE_COMPILE=1"


def check(function, beside=(), threads=2, timeout=PATIENCE):
    """What the fixture does, beside only the named works."""
    with mock.patch.object(parked, "WORKS", {name: parked.WORKS[name] for name in beside}):
        return Check(function, Settings(threads, timeout, None, None)).run()


def report_of(function, *args, **options):
    with pytest.raises(AssertionError) as failure:
        check(function, *args, **options)
    return " ".join(str(failure.value).split())


def who():
    return threading.current_thread().name.removeprefix("check_threads ")


def overlapping(first, second):
    """In a run of two threads, all of `second()` happens inside `first(pause)`."""
    barrier = threading.Barrier(2, timeout=PATIENCE)

    def call():
        if who() == "thread 1":
            first(lambda: (barrier.wait(), barrier.wait()))
        if who() != "thread 2":
            return second()
        barrier.wait()
        try:
            return second()
        finally:
            barrier.wait()

    return call


def eagerly(pause):
    with torch.compiler.set_stance("force_eager"):
        pause()


def with_a_break(x):
    x = x.sin()
    torch._dynamo.graph_break()
    return x * 2


@fresh
def test_real_races_are_reported_and_gone_with_the_library():
    # It compiles nothing, so the first fake tensors are the export's: a crash on torch 2.11.
    module = functools.partial(nn.Linear(4, 4), X)
    report = report_of(module, ["symbolic_trace", "torch.export"])
    assert "--- beside a parked symbolic_trace --- the call raised" in report
    assert "module is not installed as a submodule" in report and REMEDY in report

    report = report_of(is_in_torch_dispatch_mode, ["make_fx"])
    assert "the call returned another result" in report and "True instead of False" in report

    compiled = functools.partial(torch.compile(with_a_break, backend="eager"), X)
    report = report_of(overlapping(eagerly, compiled))
    assert "cold cache; in 2 threads with a warm cache --- thread 2 fell back to eager" in report
    assert "run: 0, and serially 2 with_a_break (test_fixture.py:" in report
    assert {patch["state"] for patch in library.status().values()} == {"disabled"}

    library.enable(strict=True)
    both = check(lambda: (module(), is_in_torch_dispatch_mode(), compiled()), parked.WORKS)
    assert torch.equal(both[0], module())
    check(overlapping(eagerly, compiled))


@fresh
def test_threads_meet_a_cold_cache_together():
    def first_calls():
        arrived, is_first = threading.Semaphore(0), iter([True])

        def let_the_others_miss_the_cache():
            if who().startswith("thread") and next(is_first, False):
                assert all(arrived.acquire(timeout=PATIENCE) for _ in range(9))

        backend = Counting(on_compile=let_the_others_miss_the_cache)
        on_waiting(lambda: who().startswith("thread") and arrived.release())
        return functools.partial(torch.compile(lambda x: x + 1, backend=backend), X), backend

    with library.enabled():
        function, backend = first_calls()
        check(function, threads=10)
        assert len(backend.compiles) == 3  # two serial runs, and all the threads
    if torch.__version__ < "2.13":  # each compiles, but counts the entries from before its wait
        return
    report = report_of(first_calls()[0], threads=10)
    assert report.startswith("check_threads failed in 10 threads with a cold cache")
    assert "fell back to eager" in report


@fresh
def test_a_call_that_must_wait_for_the_parked_thread_lets_it_go_on():
    def compiles():
        return torch.compile(lambda x: x + 1, backend=Counting())(X)

    def hands_a_trace_on():
        with ThreadPoolExecutor() as pool:
            return pool.submit(traced_modules).result()

    # An unseen wait would outlast the gate, and the parked thread would raise.
    parked.PATIENCE, log = math.inf, library_log()
    assert torch.equal(check(compiles, ["torch.compile"], timeout=2 * PATIENCE), X + 1)
    library.enable(strict=True)
    check(compiles, ["symbolic_trace", "torch.compile"])
    check(hands_a_trace_on, ["make_fx", "torch.compile"])
    assert log.getvalue() == ""


@fresh
def test_sound_code_passes_and_everything_is_put_back():
    library.enable(strict=True)
    compiled = torch.compile(with_a_break, backend="aot_eager")

    def gradients():
        inputs = [torch.ones(size, requires_grad=True) for size in (2, 3, 4)]
        return torch.autograd.grad(sum(compiled(x).sum() for x in inputs), inputs)

    def state():
        hook, rng = vars(OutputGraph)["install_global_unsafe"], torch.get_rng_state().tolist()
        callbacks = list(torch._dynamo.callback_handler.start_callbacks)
        return hook, rng, callbacks, sys.getswitchinterval(), library.status()["config"]

    torch._dynamo.on_compile_start(lambda _: None)
    before = state()
    assert len(check(gradients, ["symbolic_trace"])) == 3
    assert state() == before

    ready = []

    def sets_up_once(x):
        if not ready:
            torch._dynamo.graph_break()
            ready.append(True)
        return x + 1

    check(functools.partial(torch.compile(lambda x: sets_up_once(x * 2) * 2, backend="eager"), X))

    def modes():
        return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), (X @ X.T).dtype

    with torch.no_grad(), torch.autocast("cpu", torch.float16):
        assert check(modes) == (False, False, torch.float16)
    with torch.inference_mode():
        assert check(modes) == (False, True, torch.float32)


@fresh
def test_each_fault_is_blamed_on_its_cause():
    def raises():
        if who() in ("thread 1", "thread 3"):
            raise KeyError("twice")
        if who() == "thread 2":
            pytest.fail("once")

    report = report_of(raises, threads=4)
    assert "--- thread 1, thread 3 raised" in report and report.count("KeyError: 'twice'") == 1
    assert "thread 2 raised" in report and "Failed: once" in report and "thread 4" not in report

    total = torch.zeros(1)
    for unrepeatable in (lambda: torch.rand(2), lambda: total.add_(1)):
        report = report_of(unrepeatable)
        assert "two serial runs gave different results" in report and REMEDY not in report
    with pytest.raises(ZeroDivisionError):
        check(lambda: 1 / 0)

    with torch.device("meta"):
        assert "depends on the thread that calls it" in report_of(torch.get_default_device)
    calls = itertools.count()
    assert "changes from call to call" in report_of(lambda: next(calls) > 3)

    barrier = threading.Barrier(2, timeout=PATIENCE)

    def seeded():
        torch.manual_seed(0)
        if who().startswith("thread"):
            barrier.wait()
        return torch.rand(1)

    with library.enabled(skip=["generators"]):
        report = report_of(seeded)
    assert "default generator" in report and "without these patches: generators (skipped)" in report

    parked_data = []

    def spoilable(pause):
        parked_data.append(data := [])
        pause()
        return len(data)

    parked.WORKS["work"] = spoilable
    report = report_of(lambda: (parked_data and parked_data[-1].append(1)) or None, ["work"])
    assert "the parked thread returned another result" in report

    def leaves_a_stance():
        if who() == "thread 1":
            torch.compiler.set_stance("force_eager")

    assert "later tests in this process may fail" in report_of(leaves_a_stance, ["torch.compile"])
    with pytest.warns(RuntimeWarning, match="nothing was run beside torch.compile"):
        check(lambda: None, ["torch.compile"])

    torch.compiler.set_stance("default")
    graphs._counted = lambda graph, _origin: graph
    with pytest.warns(RuntimeWarning, match="silent eager fallbacks go unnoticed"):
        check(lambda: None, ["torch.compile"])

    def traces():
        if who() == "thread 1":
            with contextlib.suppress(Exception):  # the harm that it leaves is what counts here
                first_in_first_out(traced_modules, traced_modules)

    assert "afterwards, in a plain module call" in report_of(traces)


USERS_TESTS = """
import threading, pytest

def waits_in_threads(event):
    if " thread " in threading.current_thread().name:
        assert threading.current_thread().daemon
        event.wait()

def test_passes(check_threads):
    assert check_threads(divmod, 7, 2, threads=2) == (3, 1)

def test_frees_its_threads(check_threads):
    with pytest.raises(AssertionError, match="did not finish"):
        check_threads(waits_in_threads, event := threading.Event(), timeout=0.5)
    event.set()

def test_hangs(check_threads):
    threading.Thread(target=threading.Event().wait, name="culprit", daemon=True).start()
    check_threads(waits_in_threads, threading.Event(), threads=2, timeout=0.5)

def test_never_starts():
    pass
"""


def run_pytest(folder):
    def patiently(self, *args):
        with mock.patch.object(self, "_timeout", PATIENCE):
            return alone(self, *args)

    # The short timeout is for the threads that hang, and a busy machine must not trip it sooner.
    alone, Check._alone = Check._alone, patiently
    parked.WORKS.clear()
    with (folder / "out").open("w") as sys.stdout, (folder / "err").open("w") as sys.stderr:
        return int(pytest.main([str(folder), "-p", PLUGIN, "--capture=sys"]))


def test_a_hang_shows_stacks_at_once_and_stops_pytest(tmp_path):
    (tmp_path / "test_user.py").write_text(USERS_TESTS)
    assert in_fresh_process(run_pytest, tmp_path) == pytest.ExitCode.TESTS_FAILED
    summary, at_once = (tmp_path / "out").read_text(), (tmp_path / "err").read_text()
    assert "1 failed, 2 passed" in summary and "a thread of test_hangs is stuck" in summary
    for output in (summary, at_once):
        assert "thread 1, thread 2 did not finish in time" in output
        assert "in waits_in_threads" in output and "'culprit'" in output


def test_the_plugin_is_declared_and_loads_in_silence_without_torch():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    # Under another name, pytest would refuse `-p` and `pytest_plugins` as a second registration.
    assert project["entry-points"]["pytest11"][PLUGIN] == PLUGIN
    result = run_script(f"import sys, {PLUGIN}; assert 'torch' not in sys.modules")
    assert result.stdout + result.stderr == ""


@pytest.mark.parametrize(
    ("function", "options", "error", "message"),
    [
        (X, {}, TypeError, "needs a callable, not a Tensor"),
        (int, {"base": 2}, TypeError, "no option base.*functools.partial"),
        (int, {"threads": 1}, ValueError, "threads must be at least 2"),
        (int, {"threads": 2.0}, TypeError, "threads must be a whole number"),
        (int, {"timeout": 0}, ValueError, "timeout must be above 0"),
        (int, {"timeout": math.nan}, ValueError, "timeout must be finite"),
        (int, {"timeout": "5"}, TypeError, "timeout must be a number"),
        (int, {"rtol": 0.1}, ValueError, "both rtol and atol"),
        (int, {"rtol": 0, "atol": -1}, ValueError, "atol must be finite and not negative"),
    ],
)
def test_bad_arguments(check_threads, function, options, error, message):
    with pytest.raises(error, match=message):
        check_threads(function, **options)


def test_a_result_whose_code_has_not_run_is_refused():
    async def serve():
        pass

    for result in (serve(), (x for x in X)):
        with pytest.raises(TypeError, match="has not run"):
            check_has_run(result)


@dataclasses.dataclass
class Output(collections.OrderedDict):
    """Both a dataclass and a mapping, like transformers' `ModelOutput`."""

    logits: object

    def __post_init__(self):
        self["logits"] = self.logits


@dataclasses.dataclass
class Reply:
    value: object
    made: object = dataclasses.field(default_factory=object, compare=False)


class Cache:
    def __init__(self, value):
        self.keys, self.owner, self.update = value, self, lambda: None


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


Colour = enum.Enum("Colour", "RED GREEN")


def compared(actual, expected, rtol=None, atol=None):
    return differences(leaves_of(actual), leaves_of(expected), Settings(2, None, rtol, atol))


@pytest.mark.parametrize(
    ("make", "path"),
    [
        (lambda n: {"a": [None, (X * n, "text")]}, "result['a'][1][0]:"),
        (lambda n: Output(Cache(X * n)), "result['logits'].keys:"),
        (lambda n: Reply(SimpleNamespace(x=Slotted(X * n))), "result.value.x.value:"),
        (lambda n: torch.tensor([math.nan, n]), "result:"),
        (lambda n: [math.nan, n / 2], "result[1]:"),
        (lambda n: np.array([math.nan, n])[::-1], "result:"),
        (lambda n: np.array(["a" * n]), "result[0]: 'aa' instead of 'a'"),
        (lambda n: (X * n).to_sparse(), "result:"),
        (lambda n: torch.nested.nested_tensor([X, X[:1] * n], layout=torch.jagged), "result[1]:"),
        (lambda n: X.to([torch.half, torch.float][n - 1]), "result:"),
        (lambda n: [X, None][n - 1], "result: None instead of tensor"),
        (lambda n: io.BytesIO(b"a" * n), "result.getvalue():"),
        (lambda n: ValueError(n), "result.args[0]:"),
        (lambda n: [0] * n, "result[1] is extra"),
        (lambda n: {n: 0}, "result[1] is missing"),
        (lambda n: ({n}, Colour(n)), "result[0]:"),
    ],
)
def test_results_of_any_shape(make, path):
    assert compared(make(1), make(1)) == ""
    assert compared(make(2), make(1)).startswith(path)


def test_tolerances_hold_for_floats_only():
    assert compared([X + 1e-7, 1 + 1e-7], [X, 1.0]) == ""
    assert compared([X + 0.01, 1.01], [X, 1.0]).count("not close") == 2
    assert compared([X + 0.01, 1.01], [X, 1.0], rtol=0, atol=0.1) == ""
    assert "not equal" in compared(torch.tensor([50001]), torch.tensor([50000]), rtol=1, atol=1)
