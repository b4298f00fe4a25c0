"""The context in which Dynamo gathers the metrics of a compile (to torch 2.10).

A first backward pass compiles outside Dynamo's lock. Beside another compile, one of the two raises
"Metric(s) {'is_forward'} have already been set". Each thread now has a context of its own.
"""

import threading
from types import ModuleType
from typing import Any

from .._mechanisms.edits import SetAttribute, hide_from_dynamo
from .._patch import Edit, NotNeeded, Patch, require


class _ContextPerThread(threading.local):
    def __init__(self, shared: Any) -> None:
        self._shared, self._own = shared, type(shared)(shared._on_exit)

    def __enter__(self) -> Any:
        return self._own.__enter__()

    def __exit__(self, *exception: object) -> None:
        self._own.__exit__(*exception)

    def __getattr__(self, name: str) -> Any:
        # A compile that began before `enable()` is still in the shared one.
        return getattr(self._own if self._own.in_progress() else self._shared, name)


def _plan(utils: ModuleType) -> list[Edit]:
    if isinstance(vars(utils).get("_metrics_context_tls"), threading.local):
        raise NotNeeded("this torch keeps the metrics per thread")
    shared = require(utils, "_METRICS_CONTEXT")
    require(type(shared), "in_progress")
    hide_from_dynamo(*filter(callable, vars(_ContextPerThread).values()), with_callees=True)
    return [SetAttribute(utils, "_METRICS_CONTEXT", _ContextPerThread(shared))]


PATCH = Patch("compile_metrics", "torch._dynamo.utils", _plan)
