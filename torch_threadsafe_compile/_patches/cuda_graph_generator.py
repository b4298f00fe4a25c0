"""The default CUDA generator, which takes part in every capture (to torch 2.11).

Another thread's draw meanwhile raises "Offset increment outside graph capture encountered
unexpectedly". With other threads about, Inductor's graphs are now captured without the generator.
A graph that needs it, since it draws random numbers itself, then runs uncaptured.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._mechanisms.counters import log
from .._mechanisms.edits import Actions, WrapFunction
from .._mechanisms.plain_capture import PlainGraph, load_runtime
from .._mechanisms.threads import callers, single_threaded
from .._patch import Edit, NotNeeded, Patch, Unsupported, header, require_gpu_build


class _Verdict:
    """Shared by a forward graph and its backward, which cannot be captured without it."""

    def __init__(self, compile_id: object) -> None:
        self.compile_id, self.draws = compile_id, False


_verdicts: "weakref.WeakValueDictionary[int, _Verdict]" = weakref.WeakValueDictionary()


@functools.cache
def _say_once() -> None:
    log.warning(
        "A compiled function draws random numbers, so it runs without a CUDA graph while other "
        "threads exist: on this torch, capturing it would break their draws. To capture it, "
        "upgrade torch, or draw outside the function and pass the numbers in."
    )


def _watch_for_draws(torch: ModuleType, verdict: _Verdict, device: int) -> Any:
    generator = torch.cuda.default_generators[device]

    def draws(operator: Any, args: Any, kwargs: Any) -> bool:
        if not hasattr(operator, "_schema"):
            return "rng" in operator.name()
        given = dict(
            zip((a.name for a in operator._schema.arguments), args, strict=False), **kwargs
        )
        is_attention = any(a.name == "dropout_p" for a in operator._schema.arguments)
        is_seeded = torch.Tag.nondeterministic_seeded in operator.tags
        return is_seeded and (not is_attention or bool(given.get("dropout_p")))

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):  # type: ignore[misc, name-defined]
        supports_higher_order_operators = True

        def __torch_dispatch__(
            self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            kwargs = kwargs or {}
            # A custom operator is opaque, so it is blamed for any draw that is made while it runs.
            is_opaque = operator.namespace not in ("aten", "inductor")
            offset = is_opaque and generator.get_offset()
            result = operator(*args, **kwargs)
            if draws(operator, args, kwargs) or (is_opaque and generator.get_offset() != offset):
                verdict.draws = True
            return result

    return Watch()


def _plan(trees: ModuleType) -> list[Edit]:
    torch, generator = sys.modules["torch"], header("ATen/cuda/CUDAGeneratorImpl.h")
    if "CUDAGeneratorCaptureState" in generator:
        raise NotNeeded("this torch gives each capture a generator state of its own")
    require_gpu_build()
    if "capture_prologue" not in generator:
        raise Unsupported("CUDAGeneratorImpl.h is missing, or shows another way to capture")
    try:
        load_runtime(torch)
    except OSError as error:
        raise Unsupported(f"the CUDA runtime cannot be loaded: {error}") from None

    def cudagraphify(original: Callable[..., Any], _self: None, args: Any, kwargs: Any) -> Any:
        (model, *rest), device = args, kwargs["device_index"]
        compile_id = kwargs.get("compile_id") or object()
        verdict, is_watched = _verdicts.setdefault(id(compile_id), _Verdict(compile_id)), False

        @functools.wraps(model, assigned=("__name__",), updated=())
        def watched(inputs: list[Any]) -> Any:
            nonlocal is_watched
            if is_watched or torch.cuda.is_current_stream_capturing():
                return model(inputs)
            is_watched = True
            with _watch_for_draws(torch, verdict, device):
                return model(inputs)

        def run(inputs: list[Any]) -> Any:
            if not verdict.draws or single_threaded():
                return captured(inputs)
            _say_once()
            manager = trees.get_manager(device, create_if_none_exists=False)
            if manager and kwargs["is_backward"]:
                manager.set_to_running_backward()
            return model(inputs)

        captured = original(watched, *rest, **kwargs)
        return run

    return [WrapFunction(trees, "cudagraphify_impl", cudagraphify), *_plan_capture(torch, trees)]


def _plan_capture(torch: ModuleType, trees: ModuleType) -> list[Edit]:
    plain: weakref.WeakKeyDictionary[Any, PlainGraph] = weakref.WeakKeyDictionary()

    def begin(original: Callable[..., None], graph: Any, args: Any, kwargs: Any) -> None:
        if single_threaded() or not any(frame.f_globals is vars(trees) for frame in callers()):
            original(*args, **kwargs)
        else:
            plain[graph] = PlainGraph(torch, kwargs["pool"])

    def end(original: Callable[[], None], graph: Any, _args: Any, _kwargs: Any) -> None:
        (plain[graph].end_capture if graph in plain else original)()

    def replay(original: Callable[[], None], graph: Any, _args: Any, _kwargs: Any) -> None:
        (plain[graph].replay if graph in plain else original)()

    def keep_replaying() -> None:
        for graph, capture in list(plain.items()):
            graph.capture_end, graph.replay = capture.end_capture, capture.replay

    # On the base class, beneath whatever wraps the methods of `torch.cuda.CUDAGraph`.
    base = torch._C._CUDAGraph
    return [
        WrapFunction(base, "replay", replay),
        WrapFunction(base, "capture_end", end),
        Actions(lambda: None, keep_replaying),
        WrapFunction(base, "capture_begin", begin),
    ]


PATCH = Patch("cuda_graph_generator", "torch._inductor.cudagraph_trees", _plan, emulates=True)
