"""The dicts and sets that a compile goes through while other threads change them (every release).

The compile raises "dictionary changed size during iteration", or the like. It now starts again, as
it does for whatever other patches watch.
"""

from types import ModuleType

from .._mechanisms.edits import WrapFunction
from .._mechanisms.restarts import Restarts
from .._patch import Edit, Patch


def _plan(convert_frame: ModuleType) -> list[Edit]:
    return [WrapFunction(convert_frame, "_compile", Restarts(convert_frame).compile)]


PATCHES = (Patch("restarts", "torch._dynamo.convert_frame", _plan),)
