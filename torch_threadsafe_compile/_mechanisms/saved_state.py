"""Stand-ins for the getters and setters with which a compile saves and restores global state.

A compile's own random draws cannot be told from other threads'. So the restore takes place if no
other thread has run in the meantime, as on stock torch, and is left out otherwise.
"""

from types import ModuleType
from typing import Any

from .edits import View
from .threads import Activity


class Saved:
    """A value as it was, and what other threads have done since."""

    def __init__(self, read: Any, *args: Any) -> None:
        self.activity = Activity()
        self.value = read(*args)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.value, name)


def saving(owner: object, *getters: str) -> dict[str, Any]:
    def stand_in(name: str) -> Any:
        return lambda *args: Saved(getattr(owner, name), *args)

    return {name: stand_in(name) for name in getters}


def restoring(owner: object, *setters: str) -> dict[str, Any]:
    def stand_in(name: str) -> Any:
        def restore(*args: Any, **kwargs: Any) -> None:
            if not any(isinstance(arg, Saved) and arg.activity.others_ran() for arg in args):
                values = [arg.value if isinstance(arg, Saved) else arg for arg in args]
                getattr(owner, name)(*values, **kwargs)

        return restore

    return {name: stand_in(name) for name in setters}


def generators(torch: ModuleType) -> dict[str, Any]:
    """The members of a view of `torch` through which its generators are saved and restored."""

    def device(module: ModuleType) -> View:
        return View(module, **saving(module, "get_rng_state"), **restoring(module, "set_rng_state"))

    return {
        **{name: device(getattr(torch, name)) for name in ("random", "cuda", "xpu")},
        "get_device_module": lambda kind: device(torch.get_device_module(kind)),
        "clone": lambda state: state if isinstance(state, Saved) else torch.clone(state),
    }
