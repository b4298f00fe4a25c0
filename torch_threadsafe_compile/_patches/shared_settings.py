"""Settings that C++ keeps for the whole process, and that we cannot isolate (every release).

When two threads collide on one, it is reported once.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._mechanisms import settings
from .._mechanisms.edits import WrapFunction, hide_from_dynamo
from .._patch import Edit, Patch

# The setters in `torch._C`, and what each of them sets.
_SETTERS = {
    "_set_default_dtype": "the default dtype",
    "_set_default_tensor_type": "the default dtype",
    "_set_deterministic_algorithms": "deterministic mode",
    "_set_cudnn_allow_tf32": "the float32 precision",
    "_set_cublas_allow_tf32": "the float32 precision",
    "_set_float32_matmul_precision": "the float32 precision",
    "_set_fp32_precision_setter": "the float32 precision",
}
_PRECISIONS = (("cuda", "matmul"), ("cuda", "conv"), ("mkldnn", "matmul"))


def _noting(setting: str, read: Callable[[], object], *, shapes_graphs: bool) -> Any:
    def assign(setter: Callable[..., Any], _self: object, args: Any, kwargs: Any) -> Any:
        before = read()
        result = setter(*args, **kwargs)
        settings.note_assignment(setting, before, read(), shapes_graphs=shapes_graphs)
        return result

    hide_from_dynamo(assign, with_callees=True)
    return assign


def _assign_switch(setter: Callable[..., Any], switch: Any, args: Any, kwargs: Any) -> Any:
    """For `torch.backends.cudnn.benchmark = True` and the like."""
    backend = args[0]
    for name in ("enabled", "benchmark", "deterministic"):
        if vars(type(backend)).get(name) is switch:
            note = _noting(f"{backend.__name__}.{name}", switch.getter, shapes_graphs=False)
            return note(setter, switch, args, kwargs)
    return setter(*args, **kwargs)


def _precisions() -> dict[str, str]:
    read = sys.modules["torch"]._C._get_fp32_precision_getter
    return {".".join(key): read(*key) for key in _PRECISIONS}


def _plan(torch: ModuleType) -> list[Edit]:
    readers = {
        "the default dtype": torch.get_default_dtype,
        "deterministic mode": torch._C._get_deterministic_algorithms,
        "the float32 precision": _precisions,
    }
    edits: list[Edit] = [
        WrapFunction(torch._C, name, _noting(setting, readers[setting], shapes_graphs=True))
        for name, setting in _SETTERS.items()
    ]
    return [*edits, WrapFunction(torch.backends.ContextProp, "__set__", _assign_switch)]


PATCH = Patch("shared_settings", "torch", _plan, needs=("thread_starts",))
