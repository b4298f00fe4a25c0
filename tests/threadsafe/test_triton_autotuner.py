import types

import pytest

from tests.harness import Gate, beside
from torch_threadsafe_compile._patches import triton_autotuner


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
