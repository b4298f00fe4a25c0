"""The generators and settings that a compile saves and restores (every release).

Other threads draw the same random numbers twice, and lose a seed, a default dtype, a TF32
precision or deterministic mode that they set in the meantime. A compile now draws from a copy of
its stream, restores only what it changed itself, and starts again if another thread changes one.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from .._mechanisms import restarts
from .._mechanisms.code_swap import rebind_globals
from .._mechanisms.edits import View
from .._mechanisms.rng_streams import forking
from .._mechanisms.settings import Changes, note_compile, report_compile_beside
from .._mechanisms.threads import SoleThread
from .._mechanisms.wrappers import own_function
from .._patch import Edit, Patch, require


class _Saved(NamedTuple):
    changes: Changes
    sole_thread: SoleThread
    value: object


def _saving(owner: object, getters: list[str], setters: list[str]) -> dict[str, Any]:
    """Stand-ins for the functions with which Dynamo saves and restores settings."""

    def getter(name: str) -> Callable[..., _Saved]:
        return lambda *args: _Saved(Changes(), SoleThread(), getattr(owner, name)(*args))

    def setter(name: str) -> Callable[..., None]:
        def restore(*args: Any, **kwargs: Any) -> None:
            changes, sole_thread, value = args[-1]
            if sole_thread.is_still_alone() or (
                changes.by_this_thread() and not changes.by_another()
            ):
                getattr(owner, name)(*args[:-1], value, **kwargs)

        return restore

    return {name: getter(name) for name in getters} | {name: setter(name) for name in setters}


def _view_of(torch: ModuleType) -> View:
    in_torch = _saving(
        torch,
        ["get_default_dtype", "are_deterministic_algorithms_enabled"],
        ["set_default_dtype", "use_deterministic_algorithms"],
    )
    in_c = _saving(
        torch._C,
        ["_get_fp32_precision_getter"],
        ["_set_fp32_precision_setter", "_set_deterministic_algorithms"],
    )
    in_backends = _saving(  # from 2.16
        torch.backends, ["_get_fp32_precision_state"], ["_set_fp32_precision_state"]
    )
    return View(
        torch,
        **forking(torch, for_compile=True),
        **in_torch,
        _C=View(torch._C, **in_c),
        backends=View(torch.backends, **in_backends),
    )


def _plan(convert_frame: ModuleType) -> list[Edit]:
    settings_now = require(convert_frame, "GlobalStateGuard")

    class OwnChangesOnly:
        """Stands in for the check that the compile has left the settings as it found them."""

        def __init__(self) -> None:
            self._sole_thread, self._settings = SoleThread(), settings_now()
            self.reason = self._settings.reason

        def check(self) -> bool:
            return self._settings.check() or not self._sole_thread.is_still_alone()

    def watch_settings() -> Callable[[], str | None]:
        """A graph that was traced across a change of settings fits neither old nor new."""
        note_compile()
        changes, sole_thread, settings = Changes(), SoleThread(), settings_now()

        def what_changed() -> str | None:
            if change := changes.by_another():  # even if it has been put back
                report_compile_beside(change.setting, change.thread)
                return change.setting
            return None if settings.check() or sole_thread.is_still_alone() else settings.reason()

        return what_changed

    return [
        rebind_globals(
            own_function(convert_frame, "trace_frame", "preserve_global_state.<locals>._fn"),
            torch=_view_of(sys.modules["torch"]),
            GlobalStateGuard=OwnChangesOnly,
        ),
        restarts.watching(watch_settings),
    ]


def _plan_backends(utils: ModuleType) -> list[Edit]:
    """For AOTAutograd, Inductor and the recording of a CUDA graph."""
    torch = sys.modules["torch"]
    view = View(torch, **forking(torch, for_compile=True))
    return [rebind_globals(own_function(utils, "preserve_rng_state"), torch=view)]


PATCHES = (
    Patch("compile_restores", "torch._dynamo.convert_frame", _plan, needs=("shared_settings",)),
    Patch("backend_restores", "torch._dynamo.utils", _plan_backends, needs=("thread_starts",)),
)
