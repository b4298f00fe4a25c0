"""Python's globals that a block sets and restores (every release).

Other threads act as if they were inside the block, and overlapping blocks restore out of order.
Each thread now has its own, as do autograd's threads while they work for it.
"""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from .._mechanisms.block_wrapper import MakeBlock, WrapBlock
from .._mechanisms.code_swap import rebind_globals
from .._mechanisms.edits import SetAttribute, WrapFunction
from .._mechanisms.global_lock import GlobalLockGuard
from .._mechanisms.inherited import Inherited
from .._mechanisms.overlay import pop_overlay, push_overlay
from .._mechanisms.per_thread import per_thread_attributes, per_thread_globals
from .._mechanisms.wrappers import own_function
from .._patch import Edit, Patch, require

# Modules that `import torch` loads, with what each global is outside any block.
_GLOBALS: dict[str, dict[str, object]] = {
    "torch.autograd.graph": {"_allow_mutation_on_saved_tensors_enabled": False},
    "torch.nn.utils.parametrize": {"_cache_enabled": 0, "_cache": {}},
    "torch.utils.checkpoint": {
        "_checkpoint_debug_enabled": None,
        "_enable_checkpoint_early_stop": None,
    },
    "torch.utils.data.datapipes._decorator": {
        "_determinism": False,
        "_runtime_validation_enabled": True,
    },
}


def _plan(torch: Any) -> list[Edit]:
    edits = [*_print_options(torch._tensor_str), *_active_ddp_module(torch.nn.parallel.distributed)]
    table = _GLOBALS | {"torch.cpu": {"_current_stream": torch.cpu._default_cpu_stream}}
    for name, idle_values in table.items():
        edits += per_thread_globals(sys.modules[name], idle_values, inherited=True)
    edits.append(per_thread_attributes(torch.jit._trace, {"_trace_module_map": None}))
    return edits + _backward_patches(torch)


def _backward_patches(torch: Any) -> list[Edit]:
    """Tracers replace autograd's functions with ones that raise outside a trace (from 2.12)."""
    global_lock = GlobalLockGuard()

    def for_this_thread(name: str, *modules: ModuleType) -> Callable[[MakeBlock], Iterator[None]]:
        def wrapper(make_block: MakeBlock) -> Iterator[None]:
            with global_lock:
                me, shared = threading.get_ident(), getattr(modules[0], name)
                with make_block():
                    own = getattr(modules[0], name)

                    @functools.wraps(shared)
                    def choose(*args: Any, **kwargs: Any) -> Any:
                        return (own if threading.get_ident() == me else shared)(*args, **kwargs)

                    for module in modules:
                        setattr(module, name, choose)
                    yield

        return wrapper

    autograd = torch.autograd
    wrappers = {
        "_patch_autograd_grad": for_this_thread("grad", autograd),
        "_patch_engine_backward": for_this_thread("_engine_run_backward", autograd.graph, autograd),
    }
    present = wrappers.keys() & vars(torch.compiler).keys()
    return [WrapBlock(torch.compiler, name, wrappers[name]) for name in present]


def _print_options(tensor_str: ModuleType) -> list[Edit]:
    """`set_printoptions` changes the thread's own copy inside a block, and the shared outside."""
    shared, copies = require(tensor_str, "PRINT_OPTS"), Inherited[list[dict[str, Any]]](list)

    def values() -> dict[str, Any]:
        return (copies.peek() or [vars(shared)])[-1]

    def option(name: str) -> property:
        return property(lambda _: values()[name], lambda _, value: values().update({name: value}))

    def own_copy(make_block: MakeBlock) -> Iterator[None]:
        stack = copies.get()
        stack.append(values().copy())
        try:
            with make_block():
                yield
        finally:
            stack.pop()

    return [
        *(SetAttribute(type(shared), name, option(name)) for name in vars(shared)),
        WrapBlock(tensor_str, "printoptions", own_copy),
    ]


def _active_ddp_module(distributed: ModuleType) -> list[Edit]:
    """Dynamo splits its graphs at the buckets of the module whose forward is running."""
    ddp, here = require(distributed, "DistributedDataParallel"), _InsideDDP()

    def get_active(cls: Any) -> Any:
        shared = cls._active_ddp_module  # `replicate` sets that one
        return shared if here._active_ddp_module is None else here._active_ddp_module

    block = own_function(distributed, "DistributedDataParallel._inside_ddp_forward")
    require(ddp, "_get_active_ddp_module")
    return [
        rebind_globals(block, DistributedDataParallel=here),
        SetAttribute(ddp, "_get_active_ddp_module", classmethod(get_active)),
    ]


class _InsideDDP(threading.local):
    _active_ddp_module = None


def _plan_onnx(core: ModuleType) -> list[Edit]:
    package = core.__name__.rpartition(".")[0]
    strategies, jit = sys.modules[f"{package}._capture_strategies"], sys.modules["torch.jit"]

    def plain_isinstance(_make_block: MakeBlock) -> Iterator[None]:
        push_overlay(jit, "isinstance", isinstance)
        try:
            yield
        finally:
            pop_overlay(jit, "isinstance", isinstance)

    return [
        *per_thread_globals(sys.modules[f"{package}._flags"], {"_is_onnx_exporting": False}),
        *per_thread_globals(core, {"current_tracer": None}),
        WrapBlock(strategies, "_patch_dynamo_unsupported_functions", plain_isinstance),
    ]


def _plan_torchscript_onnx(utils: ModuleType) -> list[Edit]:
    """This exporter has more globals in C++, so it takes the global lock. Others read its flag."""
    here = threading.local()
    flag = property(
        lambda _: getattr(here, "exports", False), lambda _, value: setattr(here, "exports", value)
    )
    return [
        SetAttribute(type(require(utils, "GLOBALS")), "_in_onnx_export", flag),
        WrapFunction(utils, "_export", GlobalLockGuard().around),
    ]


PATCHES = (
    Patch("block_globals", "torch", _plan),
    Patch("onnx_export", "torch.onnx._internal.exporter._core", _plan_onnx),
    Patch(
        "onnx_torchscript",
        "torch.onnx._internal.torchscript_exporter.utils",
        _plan_torchscript_onnx,
    ),
)
