"""The arguments of the current call, which Triton's `Autotuner` keeps on itself (every release).

A thread that returns sets them to None under one that is still tuning, which then raises
"'NoneType' object is not a mapping". flash-linear-attention's kernels are all autotuned.
"""

import threading
import weakref
from types import ModuleType

from .._mechanisms.edits import SetAttribute, hide_from_dynamo
from .._patch import Edit, NotNeeded, Patch, require


class _AttributePerThread:
    """An instance attribute. It writes through, so a call under way survives apply and undo."""

    def __init__(self, name: str) -> None:
        self._name, self._per_thread = name, threading.local()

    def __get__(self, tuner: object, _owner: type | None = None) -> object:
        if tuner is None:
            return self
        try:
            return self._per_thread.values[tuner]
        except (AttributeError, KeyError):
            return vars(tuner).get(self._name)

    def __set__(self, tuner: object, value: object) -> None:
        if not hasattr(self._per_thread, "values"):
            self._per_thread.values = weakref.WeakKeyDictionary()
        self._per_thread.values[tuner] = vars(tuner)[self._name] = value


def _plan(autotuner: ModuleType) -> list[Edit]:
    tuner = require(autotuner, "Autotuner")
    require(tuner, "run")
    if "nargs" in vars(tuner):
        raise NotNeeded("this Triton manages the arguments itself")
    hide_from_dynamo(_AttributePerThread.__get__, _AttributePerThread.__set__, with_callees=True)
    return [
        SetAttribute(tuner, name, _AttributePerThread(name)) for name in ("nargs", "restore_copies")
    ]


PATCH = Patch("triton_autotuner", "triton.runtime.autotuner", _plan)
