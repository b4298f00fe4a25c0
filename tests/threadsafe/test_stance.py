import contextlib

import pytest
import torch
from torch.compiler import set_stance

import torch_threadsafe_compile as library
from tests.harness import PATIENCE, spawn

from .support import Counting, X, check_race, first_in_first_out, fresh, while_parked


def warm_function():
    """Return a function that tells whether a compiled call ran compiled."""
    backend = Counting()
    compiled = torch.compile(lambda x: x + 1, backend=backend)
    compiled(X)

    def runs_compiled():
        before = len(backend.runs)
        compiled(X)
        return len(backend.runs) > before

    return runs_compiled


def warm_call_beside_force_eager():
    runs_compiled = warm_function()

    def in_block(pause):
        with set_stance("force_eager"):
            pause()
            assert not runs_compiled()

    @set_stance("force_eager")
    def decorated(pause):
        pause()
        assert not runs_compiled()

    for parked_work in (in_block, decorated):
        assert while_parked(parked_work, runs_compiled), "ran eagerly"
        first_in_first_out(parked_work, parked_work)
        assert runs_compiled()


def test_warm_call_beside_force_eager():
    check_race(warm_call_beside_force_eager, "stance", "ran eagerly")


def new_argument_beside_skipped_guards():
    scale = torch.compile(lambda x, factor: x * len(factor), backend="eager")
    scale(X, "a")

    def skipping(pause):
        parked = torch.compile(lambda x: x + 1, backend=Counting(on_run=lambda: pauses.pop()()))
        pauses = [pause, lambda: None]
        parked(X)
        with set_stance(skip_guard_eval_unsafe=True):
            parked(X)

    assert torch.equal(while_parked(skipping, lambda: scale(X, "abc")), X * 3), "wrong value"


def test_new_argument_beside_skipped_guards():
    check_race(new_argument_beside_skipped_guards, "stance", "wrong value|skip_guard_eval_unsafe")


@fresh
def test_a_plain_call_holds_for_all_threads_even_beside_a_block():
    library.enable(strict=True)
    runs_compiled = warm_function()

    def in_block(pause):
        with set_stance("default"):
            pause()
            assert runs_compiled()

    def set_for_all():
        set_stance("force_eager")

    while_parked(in_block, set_for_all)
    assert not spawn(runs_compiled).result(PATIENCE)


@fresh
def test_blocks_nest_and_survive_exceptions():
    library.enable(strict=True)
    runs_compiled = warm_function()
    with pytest.raises(ZeroDivisionError), set_stance("force_eager"):
        with set_stance("default"):
            assert runs_compiled()
        assert not runs_compiled()
        raise ZeroDivisionError
    assert runs_compiled()


@fresh
def test_a_stance_on_its_way_to_a_block_reaches_no_other_thread():
    library.enable(strict=True)
    runs_compiled = warm_function()

    def through_a_stack(pause):
        with contextlib.ExitStack() as stack:
            stack.enter_context((set_stance("force_eager"), pause())[0])
            assert not runs_compiled()

    assert while_parked(through_a_stack, runs_compiled)
    assert runs_compiled()


@fresh
def test_stored_stances_that_overlap_leave_none_behind():
    library.enable(strict=True)
    runs_compiled = warm_function()

    def stored_then_entered(pause):
        stance = set_stance("force_eager")
        pause()
        with stance:
            assert not runs_compiled()

    first_in_first_out(stored_then_entered, stored_then_entered)
    assert runs_compiled()


@fresh
def test_a_stance_that_is_passed_on_and_never_entered_holds_for_all():
    library.enable(strict=True)
    runs_compiled = warm_function()
    while_parked(lambda pause: pause(), lambda: id(set_stance("force_eager")))
    assert not spawn(runs_compiled).result(PATIENCE)
