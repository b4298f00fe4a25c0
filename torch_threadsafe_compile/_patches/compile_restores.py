"""The generators and settings that Dynamo saves before a trace and restores after (every release).

Other threads draw the same random numbers twice, and lose a seed, a default dtype, a TF32
precision or deterministic mode that they set in the meantime.
"""

import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._mechanisms.code_swap import rebind_globals
from .._mechanisms.edits import View, WrapFunction
from .._mechanisms.saved_state import generators, restoring, saving
from .._mechanisms.threads import Activity
from .._mechanisms.wrappers import own_function
from .._patch import Edit, Patch, require

_ATTEMPTS = 5


def _view_of(torch: ModuleType) -> View:
    return View(
        torch,
        **generators(torch),
        **saving(torch, "get_default_dtype", "are_deterministic_algorithms_enabled"),
        **restoring(torch, "set_default_dtype", "use_deterministic_algorithms"),
        _C=View(
            torch._C,
            **saving(torch._C, "_get_fp32_precision_getter"),
            **restoring(torch._C, "_set_fp32_precision_setter", "_set_deterministic_algorithms"),
        ),
        backends=View(  # from 2.16
            torch.backends,
            **saving(torch.backends, "_get_fp32_precision_state"),
            **restoring(torch.backends, "_set_fp32_precision_state"),
        ),
    )


def _plan(convert_frame: ModuleType) -> list[Edit]:
    settings_now = require(convert_frame, "GlobalStateGuard")
    signature = inspect.signature(own_function(convert_frame, "_compile"))

    class OwnChangesOnly:
        """Stands in for the check that the compile has left the settings as it found them."""

        def __init__(self) -> None:
            self._activity, self._settings = Activity(), settings_now()
            self.reason = self._settings.reason

        def check(self) -> bool:
            return self._settings.check() or self._activity.others_ran()

    def until_settings_hold(
        compile_: Callable[..., Any], _self: None, args: Any, kwargs: Any
    ) -> Any:
        """A graph that was traced across a change of settings fits neither old nor new."""
        is_export = signature.bind(*args, **kwargs).arguments["export"]  # has no second try
        for _ in range(0 if is_export else _ATTEMPTS - 1):
            settings, activity = settings_now(), Activity()
            try:
                result = compile_(*args, **kwargs)
            except Exception:
                if settings.check() or not activity.others_ran():
                    raise
            else:
                if settings.check() or not activity.others_ran():
                    return result
            vars(convert_frame)["initial_global_state"] = settings_now()
        return compile_(*args, **kwargs)

    return [
        rebind_globals(
            own_function(convert_frame, "trace_frame", "preserve_global_state.<locals>._fn"),
            torch=_view_of(sys.modules["torch"]),
            GlobalStateGuard=OwnChangesOnly,
        ),
        WrapFunction(convert_frame, "_compile", until_settings_hold),
    ]


PATCH = Patch("compile_restores", "torch._dynamo.convert_frame", _plan)
