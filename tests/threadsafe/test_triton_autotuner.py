import importlib.util
import types

import pytest

from tests.harness import Gate, beside
from torch_threadsafe_compile._patches import triton_autotuner

from .support import check_race


def call_beside_tuning():
    import triton

    gate = Gate()

    def kernel(size, TILE): ...

    def measure(launch, quantiles):
        gate.park()
        return [1.0] * len(quantiles)

    jitted = types.SimpleNamespace(
        fn=kernel, arg_names=["size", "TILE"], run=lambda size, **_: size
    )
    configs = [triton.Config({"TILE": tile}) for tile in (16, 32)]
    tuned = triton.autotune(configs, key=["size"], do_bench=measure)(jitted)
    assert beside(gate, lambda: tuned.run(1), lambda: tuned.run(2)) == (1, 2)


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
def test_call_beside_tuning():
    check_race(call_beside_tuning, "triton_autotuner", "'NoneType' object is not a mapping")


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
