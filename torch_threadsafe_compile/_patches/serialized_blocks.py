"""Blocks whose state C++ keeps for all threads, or that patch a class (every release).

Overlapping blocks get each other's settings, and restore them out of order, so that cuDNN stays off
or anomaly mode on for good. They are now serialized. A thread outside any block still sees them.
"""

import contextlib
import dis
import itertools
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from .._mechanisms.block import Block
from .._mechanisms.block_wrapper import MakeBlock, WrapBlock
from .._mechanisms.code_swap import rebind_globals
from .._mechanisms.edits import View, WrapFunction, hide_from_dynamo
from .._mechanisms.fair_lock import FairLock, Hold, StrictLock
from .._mechanisms.global_lock import GlobalLockGuard
from .._mechanisms.serialized import Serialized, Setting, may_wait, mutex
from .._mechanisms.wrappers import callers_of, own_function
from .._patch import Edit, Patch, require

# The backends share one lock, since their blocks all set the precision of float32.
BACKENDS, _FUSERS = Serialized("the backends' flags"), Serialized("TorchScript's fusers")
_FACTORIES = (
    ("torch.backends", "flags", BACKENDS),
    ("torch.backends.cudnn", "flags", BACKENDS),
    ("torch.backends.miopen", "flags", BACKENDS),
    ("torch.backends.mkldnn", "flags", BACKENDS),
    ("torch.backends.nnpack", "flags", BACKENDS),
    ("torch.backends.opt_einsum", "flags", BACKENDS),
    ("torch.jit._fuser", "fuser", _FUSERS),
    ("torch.jit", "_hide_source_ranges", _FUSERS),
)


class _Switch:
    """Stands in for a setter of C++, in the methods with which a class starts and ends a block."""

    def __init__(self, purpose: str, read: Callable[[], Any], write: Callable[..., None]) -> None:
        self._blocks, self._read, self._write = Serialized(purpose), read, write
        self._outside: list[Any] = []  # what each block in force will restore
        hide_from_dynamo(_Switch.start, _Switch.start_or_set, _Switch.end, with_callees=True)

    def open(self, block: object, values: tuple[Any, ...]) -> None:
        self._blocks.open(setting := Setting(values, lambda: self._holding(values)))
        vars(block).setdefault("_settings", []).append(setting)

    def start(self, *values: Any) -> None:
        self.open(sys._getframe(1).f_locals["self"], values)

    def start_or_set(self, *values: Any) -> None:
        """`set_detect_anomaly` sets as it is created, when only the caller's code shows its use."""
        block = sys._getframe(1).f_locals["self"]
        if _is_entered_at_once(block):
            self.open(block, values)
        else:
            block._set_for_all = values, self._set_for_all(values)

    def enter_later(self, enter: Callable[[], None], block: Any, _args: Any, _kwargs: Any) -> None:
        if "_set_for_all" in vars(block):
            values, before = vars(block).pop("_set_for_all")
            self._set_for_all(before)
            self.open(block, values)
        enter()

    def end(self, *values: Any) -> None:
        if settings := vars(sys._getframe(1).f_locals["self"]).get("_settings"):
            self._blocks.close(settings.pop())
        else:  # it was never entered, or before `enable()`
            self._set_for_all(values)

    def _set_for_all(self, values: Any) -> Any:
        """Return the values before. Beside another thread's block, it holds once that ends."""
        with mutex:
            if self._blocks.is_others():
                before, self._outside[0] = self._outside[0], values
            else:
                before = self._read()
                self._write(*values)
            return before

    @contextlib.contextmanager
    def _holding(self, values: tuple[Any, ...]) -> Iterator[None]:
        before = self._read()
        self._write(*values)
        self._outside.append(before)
        yield
        self._write(*self._outside.pop())


def _is_entered_at_once(block: object) -> bool:
    frames = callers_of(type(block), "__init__")
    for frame in itertools.dropwhile(lambda it: it.f_locals.get("self") is block, frames):
        opcodes = frame.f_code.co_code[frame.f_lasti + 2 :: 2]
        ahead = [dis.opname[code] for code in opcodes[:16] if dis.opname[code] != "CACHE"]
        return ahead[:1] == ["BEFORE_WITH"] or ahead[:2] == ["COPY", "LOAD_SPECIAL"]
    return False


def _anomaly_mode(torch: Any) -> list[Edit]:
    module = torch.autograd.anomaly_mode
    switch = _Switch(
        "anomaly mode",
        lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        torch.set_anomaly_enabled,
    )
    stand_ins = {
        "detect_anomaly.__exit__": switch.end,
        "detect_anomaly.__enter__": switch.start,
        "set_detect_anomaly.__exit__": switch.end,
        "set_detect_anomaly.__init__": switch.start_or_set,
    }
    return [
        *(
            _rebind(module, path, View(torch, set_anomaly_enabled=it))
            for path, it in stand_ins.items()
        ),
        WrapFunction(module.set_detect_anomaly, "__enter__", switch.enter_later),
    ]


def _sparse_checks(torch: Any) -> list[Edit]:
    setter = "_set_check_sparse_tensor_invariants"
    read = require(torch._C, "_check_sparse_tensor_invariants")
    switch = _Switch("checks of sparse tensors", lambda: (read(),), require(torch._C, setter))
    return [
        _rebind(
            torch.sparse,
            f"check_sparse_tensor_invariants.{method}",
            View(torch, _C=View(torch._C, **{setter: stand_in})),
        )
        for method, stand_in in [("__exit__", switch.end), ("__enter__", switch.start)]
    ]


def _rebind(module: ModuleType, path: str, torch: View) -> Edit:
    return rebind_globals(own_function(module, path), torch=torch)


def _plan(torch: Any) -> list[Edit]:
    edits = [*_anomaly_mode(torch), *_sparse_checks(torch)]
    for path, name, blocks in _FACTORIES:
        module = vars(sys.modules[path]).get("m", sys.modules[path])  # a backend wraps its module
        edits.append(WrapBlock(module, name, blocks.around))
    # It replaces `Module.__call__`, as a trace does.
    quantization = sys.modules["torch.ao.quantization.utils"]
    return [
        *edits,
        WrapFunction(quantization, "get_fqn_to_example_inputs", GlobalLockGuard().around),
    ]


def _plan_profiler(profiler: ModuleType) -> list[Edit]:
    """Kineto has one session for the process. A second one cancels the first, or crashes."""
    lock = StrictLock("profiling")

    def prepare(prepare: Callable[..., Any], profile: Any, args: Any, kwargs: Any) -> Any:
        hold = vars(profile).setdefault("_hold", Hold())
        try:
            if hold not in lock.holds():
                lock.acquire(hold)
            return prepare(*args, **kwargs)
        except BaseException:
            lock.release(vars(profile).pop("_hold"))
            raise

    def stop(stop: Callable[..., Any], profile: Any, args: Any, kwargs: Any) -> Any:
        try:
            return stop(*args, **kwargs)
        finally:
            if hold := vars(profile).pop("_hold", None):
                lock.release(hold)

    profile = require(profiler, "profile")
    return [
        WrapFunction(profile, "__exit__", stop),
        WrapFunction(profile, "_prepare_trace", prepare),
    ]


def _plan_cache_folder(utils: ModuleType) -> list[Edit]:
    """The folder is set through the environment, and must not change or go under a compile."""
    lock, global_lock = FairLock("Inductor's cache folder"), GlobalLockGuard()

    def between_compiles(make: MakeBlock) -> Iterator[None]:
        with Block(lambda: lock.holding(wait=may_wait())), contextlib.ExitStack() as stack:
            ending = stack.enter_context(contextlib.ExitStack())
            with global_lock:
                stack.enter_context(make())
            stack.callback(ending.enter_context, global_lock)
            yield

    folders = sys.modules["torch._inductor.runtime.cache_dir_utils"]
    return [
        WrapBlock(utils, "fresh_cache", between_compiles),
        WrapBlock(folders, "temporary_cache_dir", between_compiles),
    ]


PATCHES = (
    Patch("serialized_blocks", "torch", _plan),
    Patch("profiler_sessions", "torch.autograd.profiler", _plan_profiler),
    Patch("cache_folder", "torch._inductor.utils", _plan_cache_folder),
)
