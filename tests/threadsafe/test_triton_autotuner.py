import importlib.util
import types
from unittest import mock

import pytest

from tests.harness import Gate, beside
from torch_threadsafe_compile._patches import triton_autotuner

from .support import check_race, forbid_waiting, overlap_at

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


def autotuned(on_measure):
    import triton

    def kernel(size, TILE): ...

    def measure(launch, quantiles):
        on_measure()
        return [1.0] * len(quantiles)

    jitted = types.SimpleNamespace(
        fn=kernel, arg_names=["size", "TILE"], run=lambda size, **_: size
    )
    configs = [triton.Config({"TILE": tile}) for tile in (16, 32)]
    return triton.autotune(configs, key=["size"], do_bench=measure)(jitted)


def call_beside_tuning():
    gate, pauses = Gate(), [lambda: None]
    tuned = autotuned(lambda: pauses[-1]())
    tuned.run(2)
    pauses.append(gate.park)
    forbid_waiting()
    assert beside(gate, lambda: tuned.run(1), lambda: tuned.run(2)) == (1, 2)


@needs_triton
def test_call_beside_tuning():
    check_race(call_beside_tuning, "triton_autotuner", "'NoneType' object is not a mapping")


def the_same_first_launch():
    measured = []
    tuned = autotuned(lambda: measured.append(1))
    results = overlap_at(type(tuned), "_bench", lambda: tuned.run(1))
    assert (results, len(measured)) == ((1, 1), 2), "tuned twice"


@needs_triton
def test_the_same_first_launch():
    check_race(the_same_first_launch, "triton_tuning", "tuned twice")


def the_same_first_launch_of_an_inductor_kernel():
    """Only the choice is real: timing a launcher needs a GPU."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    class Tuner(CachingAutotuner):
        def __init__(self):
            self.launchers = [mock.MagicMock(), mock.MagicMock()]
            self.fn = the_same_first_launch

        def __getattr__(self, _name):
            return mock.MagicMock(**{"__radd__.return_value": 0, "__add__.return_value": 0})

        def _prune_compile_results_to_launcher(self, _launcher): ...

        def benchmark_all_configs(self):
            timed.append(self)
            return {launcher: time for time, launcher in enumerate(self.launchers)}

    tuner, timed = Tuner(), []
    fastest = tuner.launchers[0]
    overlap_at(Tuner, "benchmark_all_configs", tuner.autotune_to_one_config)
    assert (tuner.launchers, len(timed)) == ([fastest], 1), "tuned twice"


def test_the_same_first_launch_of_an_inductor_kernel():
    check_race(the_same_first_launch_of_an_inductor_kernel, "inductor_tuning", "tuned twice")


@pytest.mark.parametrize("patched", [False, True])
def test_arguments_are_per_thread_on_a_stand_in(patched):
    """CPU builds of torch come without Triton."""

    class Autotuner:
        def run(self, arguments, pause):
            self.nargs = arguments
            pause()
            seen, self.nargs = self.nargs, None
            return seen

    module = types.ModuleType("autotuner")
    module.Autotuner = Autotuner
    for edit in triton_autotuner.PATCH.plan(module) if patched else []:
        edit.apply()
    gate, tuner = Gate(), Autotuner()
    seen = beside(gate, lambda: tuner.run(1, gate.park), lambda: tuner.run(2, gate.park))
    assert seen == (1 if patched else None, 2)
