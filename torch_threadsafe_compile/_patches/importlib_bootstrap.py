"""The first imports of the compiler, whose modules import each other in circles (every release).

Two threads that enter the circle at different places see half-made modules, and raise ImportError
or "partially initialized module". One thread at a time now imports modules of torch.

`warnings` passes over frames of files named like this one, so `stacklevel` works as before.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._mechanisms.edits import WrapFunction, hide_from_dynamo
from .._mechanisms.fair_lock import FairLock
from .._patch import Edit, Patch


def _plan(_torch: ModuleType) -> list[Edit]:
    lock = FairLock("importing torch's modules")

    def find_and_load(original: Callable[..., Any], _self: None, args: Any, kwargs: Any) -> Any:
        name = args[0]
        if not name.startswith("torch.") or _is_whole(sys.modules.get(name)):
            return original(*args, **kwargs)
        with lock:
            return original(*args, **kwargs)

    edit = WrapFunction(sys.modules["_frozen_importlib"], "_find_and_load", find_and_load)
    hide_from_dynamo(_is_whole)
    return [edit]


def _is_whole(module: ModuleType | None) -> bool:
    return module is not None and not getattr(module.__spec__, "_initializing", False)


PATCH = Patch("first_import", "torch", _plan)
