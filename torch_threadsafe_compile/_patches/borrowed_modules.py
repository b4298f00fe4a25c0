"""The weights that export and `functional_call` put into a live module for a while (every release).

Threads that use the same model get fake tensors, another thread's weights, or the mode that ONNX
export set. Where other threads exist, these functions now work on a copy that shares its tensors.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from .._mechanisms import module_copies
from .._mechanisms.code_swap import begin_with
from .._mechanisms.edits import Layer, WrapFunction, hide_from_dynamo
from .._mechanisms.global_lock import GLOBAL_LOCK
from .._mechanisms.overlay import pop_overlay, push_overlay
from .._mechanisms.threads import module_of, single_threaded
from .._patch import Edit, Patch, require

# What these methods do first, so that an original leads to its copy. Dynamo traces most of them,
# and must not guard on the copies in use.
_REDIRECTS = {
    "__getattr__": "if _threadsafe_copies: self = _threadsafe_holder_of(self, name)",
    **{
        method: f"if not _threadsafe_is_traced() and _threadsafe_copies: self = {copy}"
        for method, copy in {
            "__setattr__": "_threadsafe_assignee(self, name, value)",
            "_wrapped_call_impl": "_threadsafe_stand_in(self)",
            "_named_members": "_threadsafe_stand_in(self)",
            "_save_to_state_dict": "_threadsafe_stand_in(self)",
            "register_buffer": "_threadsafe_stand_in(self)",
        }.items()
    },
}


def _needs_copy(module: object) -> bool:
    # A tracer knows modules by identity, so those that it was given must stay.
    is_traced_copy = module_copies.has_copies() and GLOBAL_LOCK.is_mine()
    is_module = isinstance(module, sys.modules["torch"].nn.Module)
    return is_module and not is_traced_copy and not single_threaded()


def _plan_functional_call(torch: ModuleType) -> list[Edit]:
    stateless, compiler = torch.nn.utils.stateless, torch.compiler
    require(stateless, "_functional_call")

    def _functional_call(module: Any, *args: Any, **kwargs: Any) -> Any:  # Dynamo traces this
        if compiler.is_dynamo_compiling() or not layer.is_active() or not _needs_copy(module):
            return layer.wrapped(module, *args, **kwargs)
        with module_copies.copy_of(module, keep_changes=True) as copy:
            return layer.wrapped(copy, *args, **kwargs)

    layer = Layer(stateless, "_functional_call", _functional_call)
    hide_from_dynamo(_functional_call)
    hide_from_dynamo(_needs_copy, with_callees=True)
    module_copies.keep_from_dynamo()
    needs = {
        "_threadsafe_is_traced": compiler.is_dynamo_compiling,
        "_threadsafe_copies": module_copies.in_use,
        "_threadsafe_stand_in": module_copies.stand_in,
        "_threadsafe_holder_of": module_copies.holder_of,
        "_threadsafe_assignee": module_copies.assignee,
    }
    home = sys.modules["torch.nn.modules.module"]
    redirects = [begin_with(home, f"Module.{it}", _REDIRECTS[it], **needs) for it in _REDIRECTS]
    return [*redirects, layer]


@contextlib.contextmanager
def _without_reset() -> Iterator[None]:
    """A strict export first resets Dynamo, which drops all compiled code. Its trace uses none."""
    if (dynamo := sys.modules.get("torch._dynamo")) is None:
        yield
        return
    real_reset = dynamo.reset

    def reset() -> None:
        if module_of(sys._getframe(1)) != "torch._dynamo.functional_export":
            real_reset()

    push_overlay(dynamo, "reset", reset)
    try:
        yield
    finally:
        pop_overlay(dynamo, "reset", reset)


def _export_copy(export: Callable[..., Any], _self: None, args: Any, kwargs: Any) -> Any:
    module = args[0] if args else kwargs.get("mod", kwargs.get("model"))
    if not _needs_copy(module):
        return export(*args, **kwargs)
    with module_copies.copy_of(module, keep_changes=False) as copy, _without_reset():
        others = {key: it for key, it in kwargs.items() if key not in ("mod", "model")}
        return export(copy, *args[1:], **others)


def _exporters(name: str, module: str, *functions: str) -> Patch:
    def plan(found: ModuleType) -> list[Edit]:
        return [WrapFunction(found, function, _export_copy) for function in functions]

    return Patch(name, module, plan, needs=("functional_call",))


PATCHES = (
    Patch("functional_call", "torch", _plan_functional_call),
    _exporters("exported_module", "torch.export._trace", "_export", "_export_for_training"),
    _exporters("aot_exported_module", "torch._functorch.aot_autograd", "aot_export_module"),
    _exporters(
        "onnx_exported_module", "torch.onnx._internal.torchscript_exporter.utils", "_export"
    ),
)
