"""The arguments of the current call, which Triton's `Autotuner` keeps on itself (every release).

A thread that returns sets them to None under one that is still tuning, which then raises
"'NoneType' object is not a mapping". flash-linear-attention's kernels are all autotuned.
"""

from types import ModuleType

from .._mechanisms.attributes import AttributePerThread
from .._mechanisms.edits import SetAttribute
from .._patch import Edit, NotNeeded, Patch, require


def _plan(autotuner: ModuleType) -> list[Edit]:
    tuner = require(autotuner, "Autotuner")
    require(tuner, "run")
    if "nargs" in vars(tuner):
        raise NotNeeded("this Triton manages the arguments itself")
    return [
        SetAttribute(tuner, name, AttributePerThread(name)) for name in ("nargs", "restore_copies")
    ]


PATCH = Patch("triton_autotuner", "triton.runtime.autotuner", _plan)
