"""The dicts and sets that a compile goes through while other threads change them (every release).

The compile or export raises "dictionary changed size during iteration", or the like. It now starts
again, as a compile also does for whatever other patches watch.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._mechanisms.edits import WrapFunction
from .._mechanisms.restarts import Restarts, again_if_disturbed
from .._patch import Edit, Patch


def _all_at_once(get_items: Callable[..., Any], _self: None, args: Any, kwargs: Any) -> Any:
    """Dynamo is slow over each item, so a dict that keeps growing would spoil every attempt."""
    return list(get_items(*args, **kwargs))


def _plan(convert_frame: ModuleType) -> list[Edit]:
    users = [sys.modules[f"torch._dynamo.{name}"] for name in ("utils", "variables.builder")]
    name = "get_items_from_dict"
    return [
        WrapFunction(convert_frame, "_compile", Restarts(convert_frame).compile),
        *(WrapFunction(module, name, _all_at_once) for module in users if name in vars(module)),
    ]


def _plan_export(trace: ModuleType) -> list[Edit]:
    return [WrapFunction(trace, "_export", again_if_disturbed)]


_RELIED_ON = ("torch._dynamo.types:ConvertFrameReturn",)
PATCHES = (
    Patch("restarts", "torch._dynamo.convert_frame", _plan, emulates=True, depends_on=_RELIED_ON),
    Patch("export_restarts", "torch.export._trace", _plan_export),
)
