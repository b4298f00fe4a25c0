"""The trees of CUDA graphs behind `mode="reduce-overhead"` (every release).

Before 2.13 only one thread has any, and others fail an assertion. In all releases threads share a
function's recorded graphs, forward or backward, and one count of steps, so each overwrites the
others' outputs. Each thread now records and replays graphs of its own, and counts its own steps.
"""

import collections
import functools
import sys
import threading
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._mechanisms.edits import Actions, SetAttribute, WrapFunction, hide_from_dynamo
from .._mechanisms.fair_lock import FairLock
from .._mechanisms.inherited import Inherited, incref_tls_object, stash
from .._mechanisms.wrappers import rebound
from .._patch import Edit, Patch, require

_TORCHS_NAMES = ("tree_manager_containers", "tree_manager_locks")


class _Trees:
    """One thread's graphs and steps, under the names that torch reads."""

    def __init__(self) -> None:
        self.tree_manager_containers: dict[int, Any] = {}
        self.tree_manager_locks: dict[int, Any] = collections.defaultdict(threading.Lock)
        self.generation = self.mark_step_counter = 0
        self.functions: weakref.WeakKeyDictionary[object, Any] = weakref.WeakKeyDictionary()

    def managers(self) -> list[Any]:
        containers = self.tree_manager_containers.values()
        return [container.tree_manager for container in containers if container.tree_manager]


# The trees of threads that have ended. Their outputs may still be in use, and a thread that is
# started for each request would never get as far as a replay with new ones.
_idle: collections.deque[_Trees] = collections.deque()


class _Lease:
    def __init__(self, made_by_torch: dict[str, Any]) -> None:
        self.trees = _Trees() if made_by_torch else _take_idle() or _Trees()
        vars(self.trees).update(made_by_torch)
        for stashed_by_torch in made_by_torch.values():
            incref_tls_object(stashed_by_torch)
        for name in _TORCHS_NAMES:
            stash(name, getattr(self.trees, name))

    def __del__(self) -> None:
        if self.trees.managers():
            _idle.append(self.trees)


def _take_idle() -> _Trees | None:
    for _ in range(len(_idle)):
        try:
            trees = _idle.popleft()
        except IndexError:
            break
        managers = trees.managers()
        if any(manager.live_cudagraph_pool_storages_in_curr_execution() for manager in managers):
            _idle.append(trees)
        elif managers:
            for manager in managers:  # its last thread may have left work on another stream
                sys.modules["torch"].accelerator.synchronize(manager.device_index)
            trees.generation, trees.mark_step_counter = trees.generation + 1, 0
            return trees
    return None


class _ThisThreadsTrees:
    """Stands in for the two classes whose attributes count steps."""

    def __init__(self, lease: Inherited[_Lease], before_reading: Callable[[], None]) -> None:
        vars(self).update(_lease=lease, _before_reading=before_reading)

    def __getattr__(self, name: str) -> Any:
        if name == "generation":
            self._before_reading()
        return getattr(self._lease.get().trees, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._lease.get().trees, name, value)


def _call_counting(tracker: Any, lease: Inherited[_Lease]) -> tuple[Callable[[], None], ...]:
    """Return functions that start and stop it. It slows every call, so it starts only on demand.

    Each compiled call does `tracker.generation += 1`, in closures that are out of our reach.
    """

    class Generation(int):
        def __add__(self, step: int) -> "Generation":
            if (mine := lease.peek()) is not None:
                mine.trees.generation += step
            return Generation(int(self) + step)

    def hold_as(kind: type[int]) -> None:
        if type(tracker.generation) is not kind:
            tracker.generation = kind(tracker.generation)

    hide_from_dynamo(Generation.__add__, with_callees=True)
    return functools.partial(hold_as, Generation), functools.partial(hold_as, int)


class _FunctionPerThread:
    def __init__(self, make: Callable[[list[Any]], Any], lease: Inherited[_Lease]) -> None:
        self._make, self._lease = make, lease

    def __call__(self, inputs: list[Any]) -> Any:
        functions = self._lease.get().trees.functions
        if (function := functions.get(self)) is None:
            function = functions[self] = self._make(inputs)
        return function(inputs)


@functools.cache
def _lease_in(trees: ModuleType) -> Inherited[_Lease]:
    """One for good: functions that were compiled before a `disable()` go on using it."""
    return Inherited(lambda: _Lease(vars(trees.local)))


def _plan(trees: ModuleType) -> list[Edit]:
    require(trees, "local")
    manager, lease = require(trees, "CUDAGraphTreeManager"), _lease_in(trees)
    require(manager, "live_cudagraph_pool_storages_in_curr_execution")
    start_counting, stop_counting = _call_counting(require(trees, "GenerationTracker"), lease)
    mine = _ThisThreadsTrees(lease, start_counting)

    def get_obj(original: Callable[..., Any], _self: None, args: Any, _kwargs: Any) -> Any:
        return original(lease.get().trees, args[1])

    def per_thread(cudagraphify: Callable[..., Any], _self: None, args: Any, kwargs: Any) -> Any:
        model, _inputs, *rest = args
        return _FunctionPerThread(
            lambda inputs: cudagraphify(model, inputs, *rest, **kwargs), lease
        )

    def mark_own_backward(mark: object, first: Any, _args: Any, _kwargs: Any) -> None:
        """A backward pass that is not captured tells the manager of the thread that compiled it."""
        if own := trees.get_manager(first.device_index, create_if_none_exists=False):
            rebound(mark, own)()

    hide_from_dynamo(
        _ThisThreadsTrees.__getattr__, _ThisThreadsTrees.__setattr__, with_callees=True
    )
    hide_from_dynamo(_FunctionPerThread.__call__)
    edits: list[Edit] = [
        # The importing thread must take over torch's objects, even if it never uses a graph.
        Actions(lambda: lease.get() if vars(trees.local) else None, stop_counting),
        SetAttribute(trees, "GenerationTracker", mine),
        SetAttribute(trees, "MarkStepBox", mine),
        WrapFunction(trees, "get_obj", get_obj),
        WrapFunction(trees, "cudagraphify_impl", per_thread),
        WrapFunction(manager, "set_to_running_backward", mark_own_backward),
    ]
    if "graph_capture_lock" not in vars(trees):  # from 2.13 torch has one
        recording = FairLock("recording CUDA graphs")
        names = ("__init__", "run_eager", "record_function")
        edits += [WrapFunction(manager, name, recording.around) for name in names]
    return edits


_RELIED_ON = (
    "torch._inductor.cudagraph_trees:get_container",
    "torch._inductor.cudagraph_trees:CUDAGraphTreeManager.get_curr_generation",
)
PATCH = Patch(
    "cuda_graph_trees",
    "torch._inductor.cudagraph_trees",
    _plan,
    emulates=True,
    depends_on=_RELIED_ON,
)
