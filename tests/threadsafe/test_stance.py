import contextlib

import pytest
from torch.compiler import set_stance

import torch_threadsafe_compile as library
from tests.harness import PATIENCE, spawn
from torch_threadsafe_compile._proof.races.settings import warm_function
from torch_threadsafe_compile._proof.races.support import (
    first_in_first_out,
    while_parked,
)

from .support import fresh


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
