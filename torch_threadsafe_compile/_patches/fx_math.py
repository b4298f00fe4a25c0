"""The wrappers that `symbolic_trace` puts in place of the functions of `math` (every release).

Other threads' warm functions that use `math` fail their guards. Only the tracing thread sees them
now.
"""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._mechanisms.edits import WrapFunction
from .._mechanisms.overlay import lay_over, lift
from .._mechanisms.wrappers import rebound
from .._patch import Edit, Patch, require


def _dry_run(original: Callable[[], None], fx_patch: Any) -> None:
    """For other packages' wrappers, which may lie beneath ours."""
    rebound(original, fx_patch._replace(frame_dict={}))()


def _patch(original: Callable[[], None], fx_patch: Any, _args: Any, _kwargs: Any) -> None:
    if fx_patch.frame_dict is vars(math):
        _dry_run(original, fx_patch)
        lay_over(math, fx_patch.fn_name, fx_patch.new_fn)
    else:
        original()


def _revert(original: Callable[[], None], fx_patch: Any, _args: Any, _kwargs: Any) -> None:
    if fx_patch.frame_dict is vars(math) and lift(math, fx_patch.fn_name, fx_patch.new_fn):
        _dry_run(original, fx_patch)
    else:
        original()


def _plan(symbolic_trace: ModuleType) -> list[Edit]:
    record = require(symbolic_trace, "_PatchedFnSetItem")
    return [WrapFunction(record, "revert", _revert), WrapFunction(record, "patch", _patch)]


PATCH = Patch("fx_math", "torch.fx._symbolic_trace", _plan)
