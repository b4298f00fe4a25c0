"""The columns: what threads do beside each other. Events fix the order, so no cell is luck."""

import functools
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

import torch
from fixes import FIRST_ROWS, FIXES, LATER_ROWS, Stock
from functorch.compile import make_boxed_func
from torch import Tensor
from torch._dynamo.backends.common import aot_autograd
from torch.fx.experimental.proxy_tensor import PythonKeyTracer

from torch_threadsafe_compile._proof.interleaving import PATIENCE, Gate, spawn, spawn_until, wait
from torch_threadsafe_compile._proof.races.support import (
    Counting,
    keep_cuda_stand_in_alive,
    on_waiting,
    traced_modules,
)

T = TypeVar("T")

_THREADS = 3


class WrongResult(Exception):
    pass


class Model:
    """A compiled function that threads share. AOTAutograd traces it, as it does for Inductor."""

    def __init__(self, fix: Stock) -> None:
        self._fix, self.graphs = fix, Counting()
        backend = aot_autograd(
            fw_compiler=lambda *graph: make_boxed_func(self.graphs(*graph)),
            bw_compiler=lambda graph, _inputs: make_boxed_func(graph.forward),
        )
        self._compiled = fix.compile(_attend, backend=backend, dynamic=False)
        fix.warm_up(self.call)

    def call(self, rows: int = FIRST_ROWS, train: bool = False) -> bool:
        """Return whether a compiled graph ran."""
        before = self.graphs.runs.count(threading.get_ident())
        with self._fix.around(), torch.set_grad_enabled(train):
            output = self._compiled(_input(rows).requires_grad_(train))
            if train:
                output.sum().backward()
        _check(output, _attend(_input(rows)))
        return self.graphs.runs.count(threading.get_ident()) > before


class Scene:
    """One thread is parked at the gate, and the others go as far as they can."""

    def __init__(self, fix: str) -> None:
        self.gate, self._got_far, self._waited = Gate(), threading.Event(), False
        self.fix = FIXES[fix](self._about_to_wait)
        on_waiting(self._about_to_wait)

    def _about_to_wait(self) -> None:
        self._waited = True
        self._got_far.set()

    def ok_or_waits(self) -> str:
        return "waits" if self._waited else "ok"

    def compile(self, work: Callable[[], T]) -> T:
        """Run `work`, and park in AOTAutograd's trace if it compiles."""
        create_node = PythonKeyTracer.create_node

        def park_first(tracer: Any, kind: str, *args: Any, **kwargs: Any) -> Any:
            if kind == "call_function":
                self.gate.park()
            return create_node(tracer, kind, *args, **kwargs)

        PythonKeyTracer.create_node = park_first
        return work()

    def trace(self) -> None:
        with self.fix.around():
            if traced_modules(self.gate.park) != ["first", "second"]:
                raise WrongResult

    def overlap(self, parked: Callable[[], Any], *others: Callable[[], Any]) -> list[Any]:
        """Start each thread once the one before has parked, has to wait, or has ended."""
        futures: list[Future[Any]] = [spawn_until(self.gate, parked)]
        for work in others:
            self._got_far = got_far = threading.Event()
            futures.append(spawn(work))
            futures[-1].add_done_callback(lambda _, event=got_far: event.set())
            wait(got_far)
        self.gate.open()
        return [future.result(PATIENCE) for future in futures]


def _input(rows: int) -> Tensor:
    return torch.linspace(-1, 1, 4 * rows).view(rows, 4)


def _check(found: object, expected: Tensor) -> None:
    if not isinstance(found, Tensor) or not torch.allclose(found, expected):
        raise WrongResult


def _attend(x: Tensor) -> Tensor:
    return (x @ x.T).softmax(-1) @ x


def first_calls(scene: Scene, train: bool) -> str:
    """All need the same graph, so it is no fault that they wait for it."""
    model = Model(scene.fix)
    before, call = len(model.graphs.compiles), functools.partial(model.call, train=train)
    if not all(scene.overlap(lambda: scene.compile(call), *[call] * (_THREADS - 1))):
        return "eager"
    compiles = len(model.graphs.compiles) - before
    return f"{compiles} compiles" if compiles > 1 else "ok"


def _beside_new_shape(scene: Scene, work: Callable[[Model], T]) -> T:
    model = Model(scene.fix)
    model.call()
    new_shape = functools.partial(model.call, LATER_ROWS)
    return scene.overlap(lambda: scene.compile(new_shape), lambda: work(model))[1]


def call_beside_compile(scene: Scene) -> str:
    return scene.ok_or_waits() if _beside_new_shape(scene, Model.call) else "eager"


def flag_beside_compile(scene: Scene) -> str:
    compiling = _beside_new_shape(scene, lambda _: torch.compiler.is_compiling())
    return "wrong" if compiling else scene.ok_or_waits()


def draw_beside_compile(scene: Scene) -> str:
    drawn = _beside_new_shape(scene, lambda _: torch.rand(8))
    return "repeats" if torch.equal(drawn, torch.rand(8)) else scene.ok_or_waits()


def call_beside_trace(scene: Scene) -> str:
    model = Model(scene.fix)
    model.call()
    return scene.ok_or_waits() if scene.overlap(scene.trace, model.call)[1] else "eager"


def module_beside_trace(scene: Scene) -> str:
    module, x = torch.nn.Linear(4, 4), _input(FIRST_ROWS)
    expected = module(x)
    _check(scene.overlap(scene.trace, lambda: module(x))[1], expected)
    return scene.ok_or_waits()


class Situation(NamedTuple):
    label: str
    play: Callable[[Scene], str]


SITUATIONS = {
    "first-calls": Situation("First calls", functools.partial(first_calls, train=False)),
    "first-steps": Situation("First steps", functools.partial(first_calls, train=True)),
    "call-compile": Situation("Call, compile", call_beside_compile),
    "flag-compile": Situation("Flag, compile", flag_beside_compile),
    "draw-compile": Situation("Draw, compile", draw_beside_compile),
    "call-trace": Situation("Call, trace", call_beside_trace),
    "module-trace": Situation("Module, trace", module_beside_trace),
}


def outcome(fix: str, situation: str) -> tuple[str, str]:
    """Return the cell, and the error behind it if there is one. It needs a process of its own."""
    logging.getLogger("torch").setLevel(logging.ERROR)
    keep_cuda_stand_in_alive()
    scene = Scene(fix)
    try:
        return SITUATIONS[situation].play(scene), ""
    except WrongResult:
        return "wrong", ""
    except TimeoutError:
        return "hangs", ""
    except Exception as error:
        return "raises", f"{type(error).__name__}: {error}".splitlines()[0]
