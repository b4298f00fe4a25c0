"""What races are made of: work that can pause half way, and ways to overlap two pieces of it."""

import importlib
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..._mechanisms.edits import hide_from_dynamo
from ..._mechanisms.fair_lock import FairLock, Hold
from ..._patches import cuda_capture
from ..interleaving import PATIENCE, Gate, beside, spawn_parked, spawn_until
from . import Requirement

T = TypeVar("T")
U = TypeVar("U")
Pause = Callable[[], object]

X = torch.linspace(-1, 1, 8).reshape(2, 4)
FX_ERROR = "using FX to symbolically trace a dynamo-optimized function"
ON_A_GPU: dict[str, Any] = {
    "needs": Requirement("a CUDA device", torch.cuda.is_available),
    "new_interpreter": True,
    "slow": True,
}


def torch_has(module: str, name: str) -> Requirement:
    """For a race over something that older releases lack."""
    path = f"torch.{module}"
    return Requirement(f"{path}.{name}", lambda: hasattr(importlib.import_module(path), name))


def no_pause() -> None:
    pass


def keep_cuda_stand_in_alive() -> None:
    """Call it in the main thread, or the crash of `fake_cuda_guard` hides every other race."""
    if hasattr(torch._C, "_ensureCUDADeviceGuardSet") and not torch.cuda.is_available():
        torch._C._ensureCUDADeviceGuardSet()


class Pausing(nn.Module):
    def __init__(self, pause: Pause = no_pause) -> None:
        super().__init__()
        self.first, self.second, self.pause = nn.Linear(4, 4), nn.Linear(4, 4), pause

    def forward(self, x: Tensor) -> Any:
        x = self.first(x)
        self.pause()
        return self.second(x)


class Counting:
    """A backend that keeps the graphs that it compiles, and notes which thread runs them."""

    def __init__(self, on_compile: Pause = no_pause, on_run: Pause = no_pause) -> None:
        self.compiles: list[torch.fx.GraphModule] = []
        self.runs: list[int] = []
        self._on_compile, self._on_run = on_compile, on_run

    def __call__(self, graph: torch.fx.GraphModule, _inputs: object) -> Callable[..., Any]:
        self.compiles.append(graph)
        self._on_compile()

        def run(*args: Any) -> Any:
            self.runs.append(threading.get_ident())
            self._on_run()
            return graph.forward(*args)

        return run


def backend_calling(hook: Pause) -> Callable[..., Any]:
    def backend(graph: torch.fx.GraphModule, _inputs: object) -> Any:
        hook()
        return graph.forward

    return backend


def traced_modules(pause: Pause = no_pause) -> list[Any]:
    graph = torch.fx.symbolic_trace(Pausing(pause)).graph
    return [node.target for node in graph.nodes if node.op == "call_module"]


def compile_cold(pause: Pause = no_pause) -> Any:
    return torch.compile(lambda x: x + 1, backend=backend_calling(pause))(X)


def export(pause: Pause = no_pause) -> Any:
    return torch.export.export(Pausing(pause), (X,), strict=False)


def while_parked(parked_work: Callable[[Pause], object], work: Callable[[], T]) -> T:
    """Return the result of `work`, run while another thread is inside `parked_work(pause)`."""
    gate = Gate()
    return beside(gate, lambda: parked_work(gate.park), work)[1]


def first_in_first_out(first: Callable[[Pause], T], second: Callable[[Pause], U]) -> tuple[T, U]:
    """Start `second` while `first` is parked, then let them finish in the order they began."""
    first_gate, second_gate = Gate(), Gate()
    first_future = spawn_parked(first_gate, first, first_gate.park)
    count_waiting_as_reached(second_gate)
    second_future = spawn_until(second_gate, second, second_gate.park)
    first_gate.open()
    first_result = first_future.result(PATIENCE)
    second_gate.open()
    return first_result, second_future.result(PATIENCE)


def overlap_at(owner: object, name: str, work: Callable[[], T]) -> tuple[T, T]:
    """Overlap two calls of `work` at a function of torch's that lies outside the global lock."""
    here, function = threading.local(), getattr(owner, name)

    def pause_first(*args: Any, **kwargs: Any) -> Any:
        here.pause()
        return function(*args, **kwargs)

    def run(pause: Pause) -> T:
        here.pause = pause
        return work()

    setattr(owner, name, pause_first)
    results = first_in_first_out(run, run)
    setattr(owner, name, function)
    return results


def count_waiting_as_reached(gate: Gate) -> None:
    """A thread that must wait for a lock has come as far as it can."""
    on_waiting(gate.reached.set)


def forbid_waiting() -> None:
    def fail() -> None:
        raise AssertionError("had to wait for another thread")

    on_waiting(fail)


def on_waiting(action: Pause) -> None:
    """From now on, call `action` in any thread that is about to wait for our locks or Dynamo's."""
    wait_for_lock, wait_for_device = FairLock._wait, cuda_capture._Gate._wait

    def before_lock(lock: FairLock, hold: Hold) -> None:
        action()
        wait_for_lock(lock, hold)

    def before_device(gate: Any, others: Any) -> None:
        if others():
            action()
        wait_for_device(gate, others)

    FairLock._wait = before_lock  # type: ignore[method-assign, assignment]
    cuda_capture._Gate._wait = before_device  # type: ignore[method-assign, assignment]
    convert_frame: Any = sys.modules.get("torch._dynamo.convert_frame")
    if isinstance(lock := getattr(convert_frame, "compile_lock", None), _STOCK_LOCKS):
        convert_frame.compile_lock = _AnnouncingLock(lock, action)


class _AnnouncingLock:
    def __init__(self, lock: Any, action: Pause) -> None:
        self._lock, self._action = lock, action
        hide_from_dynamo(_AnnouncingLock.__enter__, _AnnouncingLock.__exit__, with_callees=True)

    def __enter__(self) -> None:
        if self._lock.acquire(blocking=False):
            return
        self._action()
        self._lock.__enter__()

    def __exit__(self, *_exception: object) -> None:
        self._lock.release()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lock, name)


_STOCK_LOCKS = (type(threading.RLock()), _AnnouncingLock)
