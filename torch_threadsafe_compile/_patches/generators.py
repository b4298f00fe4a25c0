"""torch's default generators on the CPU and CUDA, which all threads share (every release).

A seeded thread gets other numbers than it would alone, a checkpointed dropout has wrong gradients,
and `fork_rng` rewinds other threads. Now a kernel in front of each random operator, and stand-ins
in the functions that seed, give each task its stream.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from .._mechanisms import tasks
from .._mechanisms.code_swap import rebind_globals
from .._mechanisms.edits import Actions, SetAttribute, View, WrapFunction, hide_from_dynamo
from .._mechanisms.exits import after_atexit
from .._mechanisms.fair_lock import FairLock
from .._mechanisms.rng_streams import DefaultGenerator, Fork, forking
from .._mechanisms.threads import after_fork, single_threaded
from .._mechanisms.wrappers import own_function
from .._patch import Edit, Patch, require

_CPU = -1  # as `Tensor.get_device` numbers it
_CPU_FUNCTIONS = ("get_rng_state", "set_rng_state", "seed", "initial_seed")
# They draw only with dropout, and a kernel in front would slow every call. So they get one only
# once threads contend for a GPU's generator.
_ATTENTION = (
    "_flash_attention_forward",
    "_efficient_attention_forward",
    "_cudnn_attention_forward",
)


class _Generators(dict[int, DefaultGenerator]):
    """By device. It is empty while the patch is off."""

    is_contended = False  # on any GPU

    def start(self) -> None:
        real = sys.modules["torch"].default_generator
        self[_CPU] = DefaultGenerator(real, lambda: False, lambda: None)
        _kernels.add(_random_operators())

    def stop(self) -> None:
        for generator in list(self.values()):
            generator.use(lambda: None)  # all go on with this thread's streams
        self.clear()
        self.is_contended = False
        _kernels.remove_if_safe()

    def __missing__(self, device: int) -> DefaultGenerator:
        torch = sys.modules["torch"]
        real, is_capturing = (
            torch.cuda.default_generators[device],
            torch._C._cuda_isCurrentStreamCapturing,
        )
        return self.setdefault(device, DefaultGenerator(real, is_capturing, self._contend))

    def _contend(self) -> None:
        if not self.is_contended:
            _kernels.add(f"aten::{name}" for name in _ATTENTION)
            self.is_contended = True

    def renew_locks(self) -> None:
        _kernels.lock = threading.RLock()
        # Seeding takes these, and a `DataLoader`'s forked worker seeds first of all.
        for kind in ("cuda", "xpu", "mtia") if self else ():
            if lock := getattr(sys.modules.get(f"torch.{kind}"), "_initialization_lock", None):
                lock._at_fork_reinit()
        for generator in self.values():
            if not generator.lock._is_owned():  # type: ignore[attr-defined]
                generator.lock = threading.RLock()


class _Kernels:
    """Python kernels at the last dispatch key before a backend's own, which see every draw."""

    def __init__(self) -> None:
        self.lock, self._names = threading.RLock(), set[str]()
        self._library: Any = None

    def add(self, names: Iterable[str]) -> None:
        torch = sys.modules["torch"]
        with self.lock:
            self._library = self._library or _lasting_library()
            for name in set(names) - self._names:
                packet, _, overload = name.removeprefix("aten::").partition(".")
                operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
                self._library.impl(operator, _kernel(operator), "BackendSelect", with_keyset=True)
                self._names.add(name)

    def remove_if_safe(self) -> None:
        """A thread that is on its way into a kernel would crash, so with others about they stay."""
        with self.lock:
            if self._library and single_threaded():
                self._library._destroy()
                self._library, self._names = None, set()


_generators, _kernels = _Generators(), _Kernels()
after_fork(_generators.renew_locks)
# A finalizer may draw, and a daemon thread may keep a lock for good.
after_atexit(_generators.clear)


def _lasting_library() -> Any:
    """torch would free its kernels in an `atexit` handler, while daemon threads run them."""
    library = sys.modules["torch"].library.Library("aten", "IMPL")
    for reference in weakref.getweakrefs(library):
        if isinstance(finalizer := reference.__callback__, weakref.finalize):
            finalizer.atexit = False
    return library


@functools.cache
def _random_operators() -> list[str]:
    """Those that draw in a CPU or CUDA kernel. All others that draw call one of them."""
    in_c = sys.modules["torch"]._C
    registered = in_c._dispatch_get_registrations_for_dispatch_key
    return ["aten::native_dropout"] + [
        name
        for name in {*registered("CPU"), *registered("CUDA")}
        if name.startswith("aten::")
        and "Generator" in str(in_c._get_schema(*name.partition(".")[::2]))
    ]


def _kernel(operator: Any) -> Callable[..., Any]:
    in_c, redispatch = sys.modules["torch"]._C, operator._handle.redispatch_boxed
    keys = in_c.DispatchKey
    below = in_c._dispatch_keyset_full_after(keys.BackendSelect)
    names = [argument.name for argument in operator._schema.arguments]
    dropout_at = names.index("dropout_p") if "dropout_p" in names else None
    routes: dict[int, tuple[tuple[Any], bool, bool]] = {}

    def route(keyset: Any) -> tuple[tuple[Any], bool, bool]:
        onward = keyset & (below | in_c.DispatchKeySet(keys.PythonDispatcher))
        backend = (keyset & below).highestPriorityTypeId().name
        return routes.setdefault(
            keyset.raw_repr(), ((onward,), backend == "CPU", backend == "CUDA")
        )

    def kernel(keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
        onward, on_cpu, on_gpu = routes.get(keyset.raw_repr()) or route(keyset)
        if (on_cpu or on_gpu) and _generators and (dropout_at is None or args[dropout_at]):
            generator = _generators[_CPU] if on_cpu else _on_gpu_of(args, kwargs)
            given = kwargs.get("generator") if kwargs else None
            if given is None or given._cdata == generator.real._cdata:
                return generator.draw(redispatch, onward + args, kwargs)
        return redispatch(*onward, *args, **kwargs)

    hide_from_dynamo(kernel, with_callees=True)
    return kernel


def _on_gpu_of(args: Any, kwargs: Any) -> DefaultGenerator:
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunction():
        for argument in (*args, *kwargs.values()):
            if isinstance(argument, torch.Tensor) and argument.is_cuda:
                return _generators[argument.get_device()]
    return _generators[torch.cuda.current_device()]


class _Cpu:
    def __getattr__(self, name: str) -> Any:
        return getattr(_generators.get(_CPU, sys.modules["torch"].default_generator), name)


class _Gpus:
    def __getitem__(self, device: int) -> Any:
        return (
            _generators[device]
            if _generators
            else sys.modules["torch.cuda"].default_generators[device]
        )


class _EarlySeeds:
    """torch keeps only the last seed that was set before CUDA started. This keeps each task's."""

    def __init__(self, cuda: Any) -> None:
        self._cuda = cuda
        self._seeds: dict[tuple[tasks.Task, object], Callable[[], None]] = {}

    def defer(self, lazy_call: Callable[..., None], _self: None, args: Any, kwargs: Any) -> None:
        (seed,), task = args, tasks.current().worker
        if self._cuda.is_initialized():
            return lazy_call(seed, **kwargs)
        if not kwargs:  # a state, which torch keeps, and sets before any seed
            return lazy_call(functools.partial(self._run, task, seed))
        with _kernels.lock:
            tracked = [call[0] for call in self._cuda._lazy_seed_tracker.get_calls() if call]
            before_enable = [call for call in tracked if call != self._run_all]
            earlier = [((tasks.MAIN, call), call) for call in before_enable] + [
                *self._seeds.items()
            ]
            self._seeds = {}
            for (owner, kind), call in [*earlier, ((task, tuple(kwargs)), seed)]:
                self._seeds.pop(key := (self._living_ancestor(owner), kind), None)
                self._seeds[key] = call
        lazy_call(self._run_all, seed=True)
        return lazy_call(self._run_all, seed_all=True)

    def _run_all(self) -> None:
        with _kernels.lock:
            seeds, self._seeds = self._seeds, {}
        for (task, _), seed in seeds.items():
            self._run(task, seed)

    def _run(self, task: tasks.Task, seed: Callable[[], None]) -> None:
        tasks.run_as(self._living_ancestor(task), seed)

    def _living_ancestor(self, task: tasks.Task) -> tasks.Task:
        return next(heir.worker for heir in task.lineage() if not heir.worker.has_ended)


def _replay(replay: Callable[[], None], _graph: object, args: Any, kwargs: Any) -> None:
    if not _generators.is_contended:
        return replay(*args, **kwargs)
    return _on_gpu_of((), {}).use(replay, *args, **kwargs)


def _plan(torch: ModuleType) -> list[Edit]:
    _random_operators()
    for kind in (DefaultGenerator, Fork, _Cpu, _Gpus, _EarlySeeds):
        hide_from_dynamo(*filter(callable, vars(kind).values()), with_callees=True)
    seeds = "_manual_seed_impl" if "_manual_seed_impl" in vars(torch.random) else "manual_seed"
    functions = [own_function(torch.random, name) for name in (*_CPU_FUNCTIONS, seeds)]
    edits: list[Edit] = [
        Actions(_generators.start, _generators.stop),
        *(rebind_globals(function, default_generator=_Cpu()) for function in functions),
        rebind_globals(
            own_function(torch.random, "fork_rng"),
            torch=View(torch, **forking(torch, for_compile=False)),
        ),
    ]
    if "_cuda_isCurrentStreamCapturing" in vars(torch._C) and torch.cuda._is_compiled():
        cuda = View(torch.cuda, default_generators=_Gpus())
        edits += [
            SetAttribute(torch.cuda.random, "torch", View(torch, cuda=cuda)),
            WrapFunction(torch.cuda.random, "_lazy_call", _EarlySeeds(torch.cuda).defer),
            WrapFunction(torch.cuda.CUDAGraph, "replay", _replay),
        ]
    return edits


def _one_forward_at_a_time(wrap: Callable[..., Any], _self: object, args: Any, kwargs: Any) -> Any:
    """On a GPU, a compiled function has generators of its own for its checkpointed operators."""
    (forward, *rest), lock = args, FairLock("a compiled checkpoint")
    if not kwargs["runtime_metadata"].num_graphsafe_rng_states:
        return wrap(*args, **kwargs)

    @functools.wraps(forward)
    def locked(*inputs: Any) -> Any:
        with lock:
            return forward(*inputs)

    return wrap(locked, *rest, **kwargs)


def _plan_compiled(runtime_wrappers: ModuleType) -> list[Edit]:
    rng_prims = sys.modules["torch._prims.rng_prims"]

    def as_one_step(call: Callable[..., Any], _self: object, args: Any, kwargs: Any) -> Any:
        """A compiled checkpoint saves or swaps the state, and then runs one operator."""
        operands = args[1:]  # the first is the operator, or a state on the CPU
        on_gpu = rng_prims.get_device(operands, kwargs) == "cuda"
        if not _generators or (on_gpu and not sys.modules["torch.cuda"].is_initialized()):
            return call(*args, **kwargs)
        generator = _on_gpu_of(operands, kwargs) if on_gpu else _generators[_CPU]
        return generator.use(call, *args, **kwargs)

    names = ("run_and_save_rng_state", "run_with_rng_state", "graphsafe_run_with_rng_state")
    return [
        *(WrapFunction(type(require(rng_prims, n)), "__call__", as_one_step) for n in names),
        WrapFunction(runtime_wrappers.RuntimeWrapper, "post_compile", _one_forward_at_a_time),
    ]


PATCHES = (
    Patch("generators", "torch", _plan, needs=("thread_starts",)),
    Patch(
        "compiled_checkpoints",
        "torch._functorch._aot_autograd.runtime_wrappers",
        _plan_compiled,
        needs=("generators",),
    ),
)
