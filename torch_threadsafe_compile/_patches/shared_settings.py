"""Settings that C++ keeps for the whole process, and that we cannot isolate (every release).

When two threads collide on one, it is reported once.
"""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._mechanisms import settings
from .._mechanisms.edits import WrapFunction, hide_from_dynamo
from .._patch import Edit, Patch

_Readers = dict[str, Callable[[], object]]  # by the name of the setting
_PRECISION_SETTERS = (
    "_set_cublas_allow_tf32",
    "_set_cudnn_allow_tf32",
    "_set_float32_matmul_precision",
    "_set_fp32_precision_setter",
)


def _noting(readers: _Readers, *, shapes_graphs: bool) -> Any:
    def assign(setter: Callable[..., Any], _self: object, args: Any, kwargs: Any) -> Any:
        before = {name: read() for name, read in readers.items()}
        result = setter(*args, **kwargs)
        for name, read in readers.items():
            if read() != before[name] or len(readers) == 1:
                settings.note_assignment(name, before[name], read(), shapes_graphs=shapes_graphs)
        return result

    hide_from_dynamo(assign, with_callees=True)
    return assign


def _assign_switch(setter: Callable[..., Any], switch: Any, args: Any, kwargs: Any) -> Any:
    """For `torch.backends.cudnn.benchmark = True` and the like."""
    backend = args[0]
    for name in ("enabled", "benchmark", "deterministic"):
        if vars(type(backend)).get(name) is switch:
            note = _noting({f"{backend.__name__}.{name}": switch.getter}, shapes_graphs=False)
            return note(setter, switch, args, kwargs)
    return setter(*args, **kwargs)


def _precision(backend: str, operation: str) -> str:
    value: str = sys.modules["torch"]._C._get_fp32_precision_getter(backend, operation)
    return "ieee" if value == "none" else value


def _plan(torch: ModuleType) -> list[Edit]:
    dtype: _Readers = {"the default dtype": torch.get_default_dtype}
    precisions: _Readers = {
        f"the float32 precision of {backend} {op}": functools.partial(_precision, backend, op)
        for backend, op in (("cuda", "matmul"), ("cuda", "conv"), ("mkldnn", "matmul"))
    }
    setters = dict.fromkeys(_PRECISION_SETTERS, precisions) | {
        "_set_default_dtype": dtype,
        "_set_default_tensor_type": dtype,
        "_set_deterministic_algorithms": {
            "deterministic mode": torch._C._get_deterministic_algorithms
        },
    }
    edits: list[Edit] = [
        WrapFunction(torch._C, name, _noting(readers, shapes_graphs=True))
        for name, readers in setters.items()
    ]
    return [*edits, WrapFunction(torch.backends.ContextProp, "__set__", _assign_switch)]


PATCH = Patch("shared_settings", "torch", _plan, needs=("thread_starts",))
