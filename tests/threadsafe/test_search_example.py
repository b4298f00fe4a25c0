"""The search example, with its trials held in step through `--backend`."""

import itertools
import threading

import pytest

from tests.harness import PATIENCE, in_fresh_process
from torch_threadsafe_compile._proof.races.support import Counting, keep_cuda_stand_in_alive

from .test_examples import run_example

TRIALS, STEPS = 4, 3


def search_in_step(*flags):
    keep_cuda_stand_in_alive()
    runs, barrier = itertools.count(), threading.Barrier(TRIALS)

    def meet_the_others():
        if next(runs) >= TRIALS * STEPS:  # the serial search is over
            barrier.wait(PATIENCE)

    return run_example("search.py", Counting(on_run=meet_the_others), f"--steps={STEPS}", *flags)


@pytest.mark.parametrize(("flags", "same"), [((), TRIALS), (("--stock",), 0)])
def test_trials_equal_their_serial_runs(flags, same):
    printed = in_fresh_process(search_in_step, *flags)
    assert printed.endswith(f"{same} of {TRIALS} trials equal their serial runs\n")
