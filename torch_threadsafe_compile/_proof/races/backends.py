"""AOTAutograd, Inductor and Triton."""

import importlib.util
import os
import shutil
import threading
import types
from typing import Any
from unittest import mock

import torch

from ..interleaving import PATIENCE, Gate, beside, spawn, spawn_parked, wait
from . import Requirement, race
from .support import (
    ON_A_GPU,
    Pause,
    X,
    backend_calling,
    first_in_first_out,
    forbid_waiting,
    no_pause,
    overlap_at,
)

_LOST_ARGUMENTS = "'NoneType' object is not a mapping"
_TRITON = Requirement("Triton", lambda: importlib.util.find_spec("triton"))
_COMPILER = Requirement("a C++ compiler", lambda: shutil.which(os.environ.get("CXX", "g++")))


@race("aot_autograd_turn", "the graph lost its name")
def overlapping_aot_functions() -> None:
    aot = importlib.import_module("functorch.compile")

    def compile_and_name(pause: Pause) -> str:
        def compiler(graph: Any, _inputs: object) -> Any:
            pause()
            names.append(aot.get_aot_graph_name())
            return aot.make_boxed_func(graph)

        names: list[str] = []
        assert torch.equal(aot.aot_function(lambda x: x + 1, compiler)(X), X + 1)
        return names[0]

    for name in first_in_first_out(compile_and_name, compile_and_name):
        assert "inference" in name, "the graph lost its name"


@race("inductor_turn", "in begin_compile", needs=_COMPILER, slow=True)
def overlapping_inductor_compiles() -> None:
    from torch._inductor import compile_fx
    from torch._inductor.utils import fresh_cache
    from torch.fx.experimental.proxy_tensor import make_fx

    torch._inductor.config.compile_threads = 1
    graphs = [make_fx(lambda x: (x @ x.T,), tracing_mode="fake")(X) for _ in "ab"]

    def compile_and_run() -> Any:
        graph = graphs.pop()
        inputs = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
        with torch._guards.tracing(torch._guards.TracingContext(inputs[0].fake_mode)):
            return compile_fx.compile_fx_inner(graph, inputs)([X])[0]

    with fresh_cache():
        results = overlap_at(compile_fx, "fx_codegen_and_compile", compile_and_run)
    torch.testing.assert_close(results, (X @ X.T, X @ X.T))


@race("compile_turn", "TimeoutError", **ON_A_GPU)
def first_backward_beside_a_compile() -> None:
    """The GPU deadlock: a compile needs the autograd thread, which needs the compile lock."""
    from torch._inductor import compile_fx

    x: Any = torch.ones(4, device="cuda", requires_grad=True)
    gate, autograd_is_compiling = Gate(), threading.Event()
    compile_backward = compile_fx.compile_fx_backward

    def announce(*args: Any, **kwargs: Any) -> Any:
        autograd_is_compiling.set()
        return compile_backward(*args, **kwargs)

    compile_fx.compile_fx_backward = announce
    with torch._inductor.config.patch(force_disable_caches=True, compile_threads=1):
        loss = torch.compile(lambda x: x.sin().sum())(x)
    eager_loss = x.cos().sum()

    def park_then_differentiate() -> None:
        gate.park()
        torch.autograd.grad(eager_loss, x)

    backend = backend_calling(park_then_differentiate)
    compiling = spawn_parked(gate, torch.compile(lambda x: x + 1, backend=backend), X)
    backward = spawn(loss.backward)
    wait(autograd_is_compiling)
    gate.open()
    compiling.result(30)
    backward.result(PATIENCE)
    assert torch.allclose(x.grad, x.cos())


def _autotuned(on_measure: Pause) -> Any:
    """Triton's real autotuner around a stand-in kernel, which needs no GPU."""
    import triton

    def kernel(size: int, TILE: int) -> None: ...

    def measure(_launch: object, quantiles: list[float]) -> list[float]:
        on_measure()
        return [1.0] * len(quantiles)

    jitted = types.SimpleNamespace(
        fn=kernel, arg_names=["size", "TILE"], run=lambda size, **_: size
    )
    configs = [triton.Config({"TILE": tile}) for tile in (16, 32)]
    tuned = triton.autotune(configs, key=["size"], do_bench=measure)(jitted)
    tuned.cache_results = False  # whatever TRITON_CACHE_AUTOTUNING says
    return tuned


@race("triton_autotuner", _LOST_ARGUMENTS, needs=_TRITON)
def launch_beside_triton_tuning() -> None:
    gate, pauses = Gate(), [no_pause]
    tuned = _autotuned(lambda: pauses[-1]())
    tuned.run(2)
    pauses.append(gate.park)
    forbid_waiting()
    assert beside(gate, lambda: tuned.run(1), lambda: tuned.run(2)) == (1, 2)


@race("triton_tuning", "tuned twice", masked_by=_LOST_ARGUMENTS, needs=_TRITON)
def the_same_first_triton_launch() -> None:
    measured = []
    tuned = _autotuned(lambda: measured.append(1))
    results = overlap_at(type(tuned), "_bench", lambda: tuned.run(1))
    assert (results, len(measured)) == ((1, 1), 2), "tuned twice"


@race("inductor_tuning", "tuned twice")
def the_same_first_inductor_launch() -> None:
    """Only the choice is real: timing a launcher needs a GPU."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    timed = []

    class Tuner(CachingAutotuner):
        def __init__(self) -> None:
            self.launchers = [mock.MagicMock(), mock.MagicMock()]
            self.fn = the_same_first_inductor_launch

        def __getattr__(self, _name: str) -> Any:
            return mock.MagicMock(**{"__radd__.return_value": 0, "__add__.return_value": 0})

        def _prune_compile_results_to_launcher(self, _launcher: object) -> None: ...

        def benchmark_all_configs(self, *_args: Any, **_kwargs: Any) -> Any:
            timed.append(self)
            return {launcher: time for time, launcher in enumerate(self.launchers)}

    tuner = Tuner()
    fastest = tuner.launchers[0]
    overlap_at(Tuner, "benchmark_all_configs", tuner.autotune_to_one_config)
    assert (tuner.launchers, len(timed)) == ([fastest], 1), "tuned twice"
