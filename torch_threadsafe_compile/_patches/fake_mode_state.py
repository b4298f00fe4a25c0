"""What a `FakeTensorMode` keeps on itself while it is entered or runs a kernel (every release).

Threads that share one, or its tensors, see fake tensors on the meta device, fail its assertions,
and restore each other's modes as they leave. Each thread now has that state to itself.
"""

import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._mechanisms.attributes import ListPerThread
from .._mechanisms.edits import SetAttribute, WrapFunction, hide_from_dynamo
from .._mechanisms.threads import after_fork
from .._patch import Edit, Patch, require

_STACKS = (
    "enter_stack",
    "old_dispatch_mode_flags",
    "old_non_infra_dispatch_mode_flags",
    "old_without_ignore_compile_internals_dispatch_mode_flags",
)
_in_kernel: set[tuple[int, int]] = set()  # the ids of a thread and a mode
after_fork(_in_kernel.clear)


def _is_in_kernel(mode: object) -> bool:
    return (threading.get_ident(), id(mode)) in _in_kernel


def _set_in_kernel(mode: object, value: bool) -> None:
    vars(mode)["in_kernel_invocation"] = False  # for the time after undo
    (_in_kernel.add if value else _in_kernel.discard)((threading.get_ident(), id(mode)))


def _enter(enter: Callable[[], Any], mode: object, _args: Any, _kwargs: Any) -> Any:
    state = vars(mode)
    if not isinstance(state.get("enter_stack"), ListPerThread):
        # Threads that enter at once all end up with the same ones. One in use is left as it is.
        unused = {name: ListPerThread() for name in _STACKS if not state.get(name, True)}
        state.update(state.setdefault("_stacks_per_thread", unused))
    return enter()


def _plan(fake_tensor: ModuleType) -> list[Edit]:
    mode = require(fake_tensor, "FakeTensorMode")
    hide_from_dynamo(_is_in_kernel, _set_in_kernel, with_callees=True)
    return [
        SetAttribute(mode, "in_kernel_invocation", property(_is_in_kernel, _set_in_kernel)),
        WrapFunction(mode, "__enter__", _enter),
    ]


PATCH = Patch("fake_mode_state", "torch._subclasses.fake_tensor", _plan)
