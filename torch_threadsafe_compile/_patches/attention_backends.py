"""The switches that `sdpa_kernel` sets, which C++ keeps for all threads (every release).

Other threads' attention finds no backend or compiles the wrong one in, and overlapping blocks leave
backends off for good. A thread inside a block now has switches of its own, and C++ holds those of
the latest user. Once a block is open beside other threads, the operator loads its caller's first.
"""

import functools
import sys
import threading
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from .._mechanisms import threads
from .._mechanisms.block import Block
from .._mechanisms.code_swap import rebind_globals
from .._mechanisms.edits import Actions, View, hide_from_dynamo
from .._mechanisms.fair_lock import FairLock
from .._mechanisms.inherited import Inherited
from .._mechanisms.wrappers import own_function
from .._patch import Edit, Patch, Unsupported, require

_OP = "scaled_dot_product_attention"
_PLAIN_FUNCTIONS = ("{}_sdp_enabled", "enable_{}_sdp")
_CHECKS = {
    "can_use_cudnn_attention": "_can_use_cudnn_attention",
    "can_use_efficient_attention": "_can_use_mem_efficient_attention",
    "can_use_flash_attention": "_can_use_flash_attention",
}
_Values = dict[str, Any]  # by the name of their getter
_mutex = threading.RLock()
threads.after_fork(lambda: _mutex._at_fork_reinit())  # type: ignore[attr-defined]


class _Own:
    """One thread's switches."""

    values: _Values | None = None
    blocks = 0


class _Restore(list[Any]):
    """The backends that `sdpa_kernel` will set again as it ends."""


class _Switches:
    """`_mutex` guards all attributes. `_in_use` is held while C++ may read the switches."""

    def __init__(self, torch: Any, backends: Iterable[str]) -> None:
        self._torch, self._own = torch, Inherited(_Own)
        self.setters = {f"_get_{name}_sdp_enabled": f"_set_sdp_use_{name}" for name in backends}
        self.setters["_get_sdp_priority_order"] = "_set_sdp_priority_order"
        # While any thread has its own: those of all other threads, and those that C++ holds.
        self._shared: _Values = {}
        self._loaded: _Values = {}
        self._owners = 0
        self._in_use = FairLock("choosing an attention backend")
        self._use = Block(lambda: self._in_use.holding(self._key()))
        self._kernels: Any = None

    def get(self, getter: str) -> Any:
        with _mutex:
            return self._mine()[getter] if self._owners else getattr(self._torch._C, getter)()

    def set(self, getter: str, value: Any) -> None:
        """Inside a block this holds for the thread, and outside for all."""
        with _mutex:
            if self._owners and isinstance(value, bool | list):
                self._mine()[getter], self._loaded[getter] = value, None
                self._load_if_unused()
            else:  # which also rejects other types
                getattr(self._torch._C, self.setters[getter])(value)

    def set_own(self, getter: str, value: Any) -> None:
        """For `_sdpa_kernel`, which Dynamo and its graphs call with no block around it."""
        with _mutex:
            own = self._take_own()
            self.set(getter, value)
            self._drop_own(own, if_unchanged=True)

    def open(self, backends: list[Any]) -> _Restore:
        with _mutex:
            self._take_own().blocks += 1
            return _Restore(backends)

    def close(self) -> None:
        with _mutex:
            own = self._own.get()
            own.blocks = max(own.blocks - 1, 0)
            self._drop_own(own)

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function of C++ that reads the switches."""
        with self._use:
            with _mutex:
                self._load(self._mine())
            return function(*args, **kwargs)

    def on_thread_start(self) -> None:
        with _mutex:
            if self._owners:
                self._intercept()

    def step_aside(self) -> None:
        """A block that is still open goes on as on stock torch."""
        with _mutex:
            self._load(self._mine())
            self._owners, self._shared, self._own = 0, {}, Inherited(_Own)
            self._stop_intercepting()

    def _mine(self) -> _Values:
        own = self._own.peek()
        return own.values if own and own.values else self._shared

    def _key(self) -> object:
        """Threads with equal switches run attention side by side."""
        with _mutex:
            return (mine := self._mine()) != self._shared and mine.copy()

    def _take_own(self) -> _Own:
        own = self._own.get()
        if own.values is None:
            if not self._owners:
                self._shared = {getter: self.get(getter) for getter in self.setters}
                self._loaded = self._shared.copy()
            own.values = self._shared.copy()
            self._owners += 1
            if not threads.single_threaded():
                self._intercept()
        return own

    def _drop_own(self, own: _Own, *, if_unchanged: bool = False) -> None:
        if own.values is None or own.blocks or (if_unchanged and own.values != self._shared):
            return
        own.values = None
        self._owners -= 1
        if self._owners:
            self._load_if_unused()
        else:
            self._load(self._shared)
            self._shared = {}
            self._stop_intercepting()

    def _load_if_unused(self) -> None:
        """For readers that we do not intercept, such as the fast path of `MultiheadAttention`."""
        self._in_use.run_if_idle(lambda: self._load(self._mine()))

    def _load(self, values: _Values) -> None:
        for getter, value in values.items():
            if self._loaded[getter] != value:
                getattr(self._torch._C, self.setters[getter])(value)
                self._loaded[getter] = value

    def _intercept(self) -> None:
        if self._kernels is not None:
            return
        torch_c = self._torch._C
        # The entry for batched tensors is the same function as the two that we replace. It can
        # still be called afterwards, and unlike a kernel from `get_kernel` it releases the GIL.
        keys = torch_c.DispatchKeySet(torch_c.DispatchKey.FuncTorchBatched)
        operator = torch_c._dispatch_find_schema_or_throw(f"aten::{_OP}", "")
        kernel = functools.partial(self.call, operator.redispatch_boxed, keys)
        warnings.filterwarnings("ignore", f"(?s).*Overriding a previously registered kernel.*{_OP}")
        self._kernels = torch_c._dispatch_library("IMPL", "aten", "", __file__, 0)
        for key in ("CompositeImplicitAutograd", "FuncTorchVmapMode"):
            self._kernels.impl(_OP, key, kernel, False)

    def _stop_intercepting(self) -> None:
        """Freeing a kernel would crash another thread that is inside it."""
        if self._kernels is not None and threads.single_threaded():
            self._kernels.reset()
            self._kernels = None


def _view(torch: Any, switches: _Switches, write: Callable[[str, Any], None]) -> View:
    """`torch`, with stand-ins for the functions of `torch._C` that touch the switches."""
    members = {}
    for getter, setter in switches.setters.items():
        members[getter] = functools.partial(switches.get, getter)
        members[setter] = functools.partial(write, getter)
    for name in _CHECKS.values():
        members[name] = functools.partial(switches.call, getattr(torch._C, name))
    return View(torch, _C=View(torch._C, **members))


def _plan(torch: Any) -> list[Edit]:
    attention: Any = sys.modules["torch.nn.attention"]
    cuda = sys.modules["torch.backends.cuda"]
    for key in ("CompositeImplicitAutograd", "FuncTorchVmapMode", "FuncTorchBatchedDecomposition"):
        if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{_OP}", key):
            raise Unsupported(f"{_OP} has no kernel for {key}")
    switches = _Switches(torch, require(attention, "_backend_names"))
    plain, own = _view(torch, switches, switches.set), _view(torch, switches, switches.set_own)

    def note_backends(**options: bool) -> _Restore:
        return switches.open(attention._cur_sdpa_kernel_backends(**options))

    def set_backends(backends: list[Any], set_priority: bool) -> None:
        try:
            attention._sdpa_kernel(backends, set_priority)
        finally:
            if isinstance(backends, _Restore):
                switches.close()

    hide_from_dynamo(note_backends, set_backends, with_callees=True)
    hide_from_dynamo(
        _Switches.get, _Switches.set, _Switches.set_own, _Switches.call, with_callees=True
    )
    block = own_function(attention, "sdpa_kernel")
    edits: list[Edit] = [
        Actions(lambda: threads.on_start.append(switches.on_thread_start), switches.step_aside),
        Actions(lambda: None, lambda: threads.on_start.remove(switches.on_thread_start)),
        rebind_globals(block, _cur_sdpa_kernel_backends=note_backends, _sdpa_kernel=set_backends),
        rebind_globals(own_function(attention, "_cur_sdpa_kernel_backends"), torch=own),
        rebind_globals(own_function(attention, "_sdpa_kernel"), torch=own),
    ]
    names = {form.format(name) for name in attention._backend_names for form in _PLAIN_FUNCTIONS}
    for name in sorted(names.union(_CHECKS) & vars(cuda).keys()):
        edits.append(rebind_globals(own_function(cuda, name), torch=plain))
    return edits


PATCH = Patch("attention_backends", "torch", _plan, needs=("thread_starts",))
