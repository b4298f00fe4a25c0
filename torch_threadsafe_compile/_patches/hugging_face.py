"""What transformers and accelerate change for all threads while they build or run a model.

A load sets the default dtype, and replaces functions of torch and methods of its own. Other threads
then compute in bfloat16 or get meta tensors, and overlapping loads leave that in place for good. It
now holds for the loading thread alone. Releases differ, so an absent function is passed over.
"""

import contextlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from .._mechanisms.code_swap import rebind_globals
from .._mechanisms.default_dtype import own_default_dtype
from .._mechanisms.edits import (
    FunctionWrapper,
    Layer,
    SetAttribute,
    View,
    WrapFunction,
    hide_from_dynamo,
)
from .._mechanisms.overlay import assign, assignments_per_thread
from .._mechanisms.per_thread import per_thread_globals
from .._mechanisms.wrappers import own_function
from .._patch import Edit, NotNeeded, Patch, require

# Context managers that replace attributes. A patch's module imports all those of its package.
_REPLACERS = {
    "transformers.initialization": (
        "guard_torch_init_functions",
        "no_init_weights",
        "no_tie_weights",
        "meta_device_safe_creation_ops",
    ),
    "transformers.monkey_patching": ("apply_patches",),
    "transformers.integrations.accelerate": ("skip_device_map_check", "init_on_device"),
    "accelerate.big_modeling": ("init_on_device",),
}
# Globals that are set for the length of a load, and their values at other times.
_FLAGS = {
    "transformers.integrations.hub_kernels": ("ALLOW_ALL_KERNELS", False),
    "transformers.modeling_utils": ("_init_weights", True),  # in 4.x
}


def _plan_replacers(package: str) -> list[Edit]:
    modules = [sys.modules[name] for name in _REPLACERS if name in sys.modules]
    return [
        assignments_per_thread(module, name)
        for module in modules
        if module.__name__.startswith(package)
        for name in _REPLACERS[module.__name__]
        if f"def {name}(" in inspect.getsource(module)
    ]


@contextlib.contextmanager
def _block_with_own_dtype(block: Any, _self: None, args: Any, kwargs: Any) -> Iterator[Any]:
    with own_default_dtype(), block(*args, **kwargs) as value:
        yield value


def _call_with_own_dtype(function: Callable[..., Any], _cls: type, args: Any, kwargs: Any) -> Any:
    with own_default_dtype():
        return function(*args, **kwargs)


def _wrap_class_method(cls: type, name: str) -> Edit:
    def is_active() -> bool:
        return layer.is_active()

    wrapper = FunctionWrapper(require(cls, name), _call_with_own_dtype, enabled=is_active)
    layer = Layer(cls, name, wrapper)
    return layer


def _setattr(owner: object, name: str, value: object) -> None:
    (assign if isinstance(owner, ModuleType) else setattr)(owner, name, value)


def _plan_transformers(modeling_utils: ModuleType) -> list[Edit]:
    edits = _plan_replacers("transformers")
    if "local_torch_dtype" in vars(modeling_utils):
        edits.append(WrapFunction(modeling_utils, "local_torch_dtype", _block_with_own_dtype))
    else:  # in 4.x these set the dtype themselves
        model = require(modeling_utils, "PreTrainedModel")
        edits += [_wrap_class_method(model, name) for name in ("from_pretrained", "_from_config")]
        # For `no_init_weights`, whose code is already swapped for the sake of its flag.
        edits.append(SetAttribute(modeling_utils, "setattr", _setattr))
    for module_name, (name, idle_value) in _FLAGS.items():
        if name in getattr(sys.modules.get(module_name), "__dict__", ()):
            edits += per_thread_globals(sys.modules[module_name], {name: idle_value})
    return edits


class _SafeGlobalsAsBlock(threading.local):
    """For accelerate's `load`, which adds safe globals, clears all, and puts the old ones back."""

    def __init__(self) -> None:
        self._blocks: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.modules["torch"].serialization, name)

    def get_safe_globals(self) -> list[object]:
        return []

    def add_safe_globals(self, allowed: list[object]) -> None:
        self._blocks.append(self.safe_globals(allowed))
        self._blocks[-1].__enter__()

    def clear_safe_globals(self) -> None:
        if self._blocks:
            self._blocks.pop().__exit__(None, None, None)


def _plan_accelerate(_big_modeling: ModuleType) -> list[Edit]:
    edits, other = _plan_replacers("accelerate"), sys.modules["accelerate.utils.other"]
    if "TORCH_SAFE_GLOBALS" in vars(other):
        torch = View(sys.modules["torch"], serialization=_SafeGlobalsAsBlock())
        edits.append(rebind_globals(own_function(other, "load"), torch=torch))
    return edits


class _Tracing(threading.local):
    compiling, global_var = False, None


_tracing = _Tracing()


def _per_thread(name: str) -> property:
    def read(_collector: object) -> Any:
        return getattr(_tracing, name)

    def write(_collector: object, value: object) -> None:
        setattr(_tracing, name, value)

    hide_from_dynamo(read, write)
    return property(read, write)


def _plan_outputs(output_capturing: ModuleType) -> list[Edit]:
    """While a model is traced, all threads' hidden states go to that model's collector."""
    collector, names = vars(output_capturing).get("_active_collector"), ("compiling", "global_var")
    if not all(name in getattr(collector, "__dict__", ()) for name in names):
        raise NotNeeded("this transformers has no shared collector of outputs")
    return [SetAttribute(type(collector), name, _per_thread(name)) for name in names]


PATCHES = (
    Patch("transformers_loads", "transformers.modeling_utils", _plan_transformers),
    Patch("transformers_outputs", "transformers.utils.output_capturing", _plan_outputs),
    Patch("accelerate_loads", "accelerate.big_modeling", _plan_accelerate, needs=("torch_load",)),
)
