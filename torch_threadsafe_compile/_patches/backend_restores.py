"""The generators that AOTAutograd, Inductor and CUDA graphs save and restore (every release).

Other threads draw the same random numbers twice.
"""

import sys
from types import ModuleType

from .._mechanisms.code_swap import rebind_globals
from .._mechanisms.edits import View
from .._mechanisms.saved_state import generators
from .._mechanisms.wrappers import own_function
from .._patch import Edit, Patch


def _plan(utils: ModuleType) -> list[Edit]:
    torch = sys.modules["torch"]
    preserve = own_function(utils, "preserve_rng_state")
    return [rebind_globals(preserve, torch=View(torch, **generators(torch)))]


PATCH = Patch("backend_restores", "torch._dynamo.utils", _plan)
