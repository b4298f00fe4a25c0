"""The shipped races: each is real on stock torch, and gone thanks to the patch that it names."""

import importlib
import os
import signal
import threading
from pathlib import Path

import pytest

import torch_threadsafe_compile as library
from tests.harness import in_fresh_process
from torch_threadsafe_compile._patches import PATCHES
from torch_threadsafe_compile._proof import trials
from torch_threadsafe_compile._proof.races import Race, all_races
from torch_threadsafe_compile._proof.races.support import ON_A_GPU, first_in_first_out
from torch_threadsafe_compile._proof.trials import (
    Comparison,
    Trial,
    compare,
    run_trial,
    status_after_imports,
)
from torch_threadsafe_compile._proof.verdict import Verdict


@pytest.fixture(scope="module")
def states():
    return {name: patch["state"] for name, patch in status_after_imports().items()}


def as_parameter(race):
    marks = [pytest.mark.gpu] if race.needs is ON_A_GPU["needs"] else []
    return pytest.param(race, id=race.name, marks=marks)


@pytest.mark.parametrize("race", list(map(as_parameter, all_races())))
def test_race(race, states):
    if reason := race.why_not_here():
        pytest.skip(reason)
    result = compare(race, strict=True)
    assert result.library.failure is None, result.library.output + result.library.failure
    if states[race.patch] == "not needed":
        assert result.verdict is Verdict.FIXED_IN_TORCH, result.stock.failure
        return
    assert result.stock.shows(race.stock_symptom), result.stock.failure
    without_its_patch = run_trial(race, with_library=True, strict=True, skip=[race.patch])
    assert without_its_patch.shows(race.symptom), without_its_patch.failure


def test_every_patch_fits_this_torch(states):
    assert set(states.values()) <= {"applied", "not needed"}


def test_every_patch_has_a_race():
    # These mend what other patches break. See test_fx_module_methods and test_blocks.
    patches = {patch.name for patch in PATCHES} - {"fx_module_lookup", "module_types"}
    assert {race.patch for race in all_races()} == patches


def failed_with(message, line="work()"):
    where = f'Traceback (most recent call last):\n  File "race.py", line 1, in race\n    {line}\n'
    return Trial(f"{where}{message}\n", output="")


PASSED = Trial(None, output="")
SYMPTOM = failed_with("AssertionError: ran eagerly")
OTHER = failed_with("AttributeError: no such thing", line='assert runs(), "ran eagerly"')


@pytest.mark.parametrize(
    ("stock", "library", "verdict"),
    [
        (SYMPTOM, PASSED, Verdict.FIXED_BY_LIBRARY),
        (PASSED, PASSED, Verdict.FIXED_IN_TORCH),
        (SYMPTOM, SYMPTOM, Verdict.REMAINS),
        (SYMPTOM, OTHER, Verdict.REMAINS),
        (PASSED, OTHER, Verdict.REMAINS),
        (OTHER, OTHER, Verdict.INCONCLUSIVE),
    ],
)
def test_verdicts(stock, library, verdict):
    assert Comparison(Race(print, "stance", "ran eagerly"), stock, library).verdict is verdict


def test_a_summary_is_the_first_line_of_the_last_error():
    last = failed_with("torch._dynamo.exc.Unsupported: a break\n  Explanation: none")
    assert Trial(f"{SYMPTOM.failure}\n{last.failure}", "").summary == "Unsupported: a break"
    assert failed_with("AssertionError: math.pow is odd").summary == "math.pow is odd"


def test_an_assert_without_a_message_is_known_by_its_source():
    trial = failed_with("AssertionError", line="assert TRACER is None")
    assert trial.shows("TRACER") and trial.summary == "assert TRACER is None"


def crashes():
    os.kill(os.getpid(), signal.SIGSEGV)


def test_a_crash_is_reported_with_its_stack():
    trial = run_trial(Race(crashes, "stance", ""), with_library=False)
    assert trial.summary == "the process crashed: Segmentation fault"
    assert "in crashes" in trial.output


def hangs():
    threading.Event().wait()


def test_a_hang_is_reported_with_the_stacks():
    trial = run_trial(Race(hangs, "stance", ""), with_library=False, patience=1)
    assert trial.summary.startswith("the process hung for 1 s")
    assert "most recent call first" in trial.output


def is_on_stock_torch():
    assert {patch["state"] for patch in library.status().values()} == {"disabled"}


def test_the_variable_does_not_reach_the_stock_side(monkeypatch):
    monkeypatch.setenv("TORCH_THREADSAFE_COMPILE", "1")
    race = Race(is_on_stock_torch, "stance", "", new_interpreter=True)
    assert run_trial(race, with_library=False).failure is None
    assert os.environ["TORCH_THREADSAFE_COMPILE"] == "1"


def test_the_stock_side_takes_back_what_a_sitecustomize_enabled():
    in_fresh_process(stock_side_after_enable)


def stock_side_after_enable():
    importlib.import_module("torch_threadsafe_compile.auto")
    library.enable()
    trials._run(is_on_stock_torch, "stance", None, Path(os.devnull))


def never_overlaps():
    first_in_first_out(lambda _pause: None, lambda _pause: None)


def test_a_race_whose_threads_never_overlap_is_not_taken_for_fixed():
    result = compare(Race(never_overlaps, "stance", "ran eagerly"))
    assert result.verdict is Verdict.INCONCLUSIVE
    assert result.stock_summary.startswith("unexpected: the thread never parked")
