"""Blocks that set process-wide state, and restore it as they end."""

import functools
import importlib.util
import io
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

from . import Requirement, race
from .support import ON_A_GPU, Pause, Pausing, X, export, first_in_first_out, while_parked

MakeBlock = Callable[[], Any]
_Q = torch.linspace(-1, 1, 64).reshape(1, 2, 4, 8)


def _needs(package: str) -> Requirement:
    return Requirement(package, lambda: importlib.util.find_spec(package))


def inside(make_block: MakeBlock, read: Callable[[], Any] = lambda: None) -> Callable[[Pause], Any]:
    def work(pause: Pause) -> Any:
        with make_block():
            pause()
            return read()

    return work


def check_overlap(name: str, first: MakeBlock, second: MakeBlock, read: Callable[[], Any]) -> None:
    """Each of two overlapping blocks must see what it sees alone, and leave nothing behind."""
    works, before = (inside(first, read), inside(second, read)), read()
    alone = tuple(work(lambda: None) for work in works)
    assert alone[1] != before, f"{name} changes nothing"
    seen = first_in_first_out(*works)
    assert (seen, read()) == (alone, before), f"overlapping blocks of {name} got mixed up"


def check_isolated(name: str, make_block: MakeBlock, read: Callable[[], Any]) -> None:
    before = read()
    assert while_parked(inside(make_block), read) == before, f"{name} reached another thread"
    check_overlap(name, make_block, make_block, read)


def attention_backend(q: torch.Tensor = _Q) -> str:
    q = q.clone().requires_grad_()
    return type(nn.functional.scaled_dot_product_attention(q, q, q).grad_fn).__name__


@race("attention_backends", "sdpa_kernel reached another thread")
def attention_beside_sdpa_kernel() -> None:
    def read() -> object:
        return attention_backend(), torch.backends.cuda.flash_sdp_enabled()

    math = functools.partial(sdpa_kernel, SDPBackend.MATH)
    check_isolated("sdpa_kernel", math, read)
    check_overlap("sdpa_kernel", lambda: sdpa_kernel(SDPBackend.FLASH_ATTENTION), math, read)


@race("attention_backends", "got another thread's backend", **ON_A_GPU)
def recomputed_attention_beside_sdpa_kernel() -> None:
    from torch.utils.checkpoint import checkpoint

    q, seen = _Q.cuda().requires_grad_(), []

    def attend(q: torch.Tensor) -> torch.Tensor:
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
            seen.append(attention_backend(q.detach()))
        return q.sin()

    def train(pause: Pause) -> None:
        with sdpa_kernel(SDPBackend.MATH):
            loss = checkpoint(attend, q, use_reentrant=False).sum()
            pause()
            loss.backward()

    first_in_first_out(train, inside(lambda: sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION)))
    assert seen == seen[:1] * 2, f"the recomputation got another thread's backend: {seen}"


@race("forward_ad", "wrong tangents")
def overlapping_forward_derivatives() -> None:
    one = torch.ones(())

    def function(pause: Pause, x: torch.Tensor) -> torch.Tensor:
        y = x * x
        pause()
        return 3 * y

    def jvp(pause: Pause) -> Any:
        return torch.func.jvp(functools.partial(function, pause), (one,), (one,))[1]

    def dual(pause: Pause) -> Any:
        with forward_ad.dual_level():  # type: ignore[no-untyped-call]
            return forward_ad.unpack_dual(function(pause, forward_ad.make_dual(one, one))).tangent

    for pair in [(jvp, jvp), (dual, dual), (jvp, dual), (dual, jvp)]:
        tangents = first_in_first_out(*pair)
        assert tangents == (6, 6), f"wrong tangents: {tangents}"


@race("compiled_autograd", "compiled autograd reached another thread")
def backward_beside_compiled_autograd() -> None:
    from torch._dynamo import compiled_autograd

    def compiler(graph: Any) -> Any:
        def run(*args: Any) -> Any:
            runs.append(True)
            return graph(*args)

        return run

    def is_compiled() -> object:
        runs.clear()
        torch.ones(2, requires_grad=True).sin().sum().backward()  # type: ignore[no-untyped-call]
        return bool(runs), compiled_autograd.compiled_autograd_enabled

    runs: list[bool] = []
    enable = functools.partial(compiled_autograd._enable, compiler)
    check_isolated("compiled autograd", enable, is_compiled)
    check_overlap("compiled autograd", compiled_autograd._disable, enable, is_compiled)


@race("block_globals", "cached reached another thread")
def python_globals_beside_their_blocks() -> None:
    from torch.utils import checkpoint
    from torch.utils.data.datapipes import _decorator as pipes

    graph, ddp = torch.autograd.graph, nn.parallel.DistributedDataParallel
    layer, stream = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)), torch.cpu.Stream()
    table: dict[str, tuple[MakeBlock, Callable[[], Any]]] = {
        "cached": (nn.utils.parametrize.cached, lambda: layer.weight is layer.weight),
        "printoptions": (lambda: torch._tensor_str.printoptions(precision=1), lambda: str(X)),
        "set_checkpoint_early_stop": (
            lambda: checkpoint.set_checkpoint_early_stop(False),
            lambda: checkpoint._enable_checkpoint_early_stop,
        ),
        "set_checkpoint_debug_enabled": (
            lambda: checkpoint.set_checkpoint_debug_enabled(True),
            lambda: checkpoint._checkpoint_debug_enabled,
        ),
        "allow_mutation_on_saved_tensors": (
            graph.allow_mutation_on_saved_tensors,
            lambda: graph._allow_mutation_on_saved_tensors_enabled,
        ),
        "datapipes' determinism": (
            pipes.guaranteed_datapipes_determinism,
            lambda: pipes._determinism,
        ),
        "datapipes' validation": (
            pipes.runtime_validation_disabled,
            lambda: pipes._runtime_validation_enabled,
        ),
        "cpu.stream": (lambda: torch.cpu.stream(stream), torch.cpu.current_stream),
        "DDP's forward": (lambda: ddp._inside_ddp_forward(layer), ddp._get_active_ddp_module),
    }
    for name, (make_block, read) in table.items():
        check_isolated(name, make_block, read)

    def trace(pause: Pause) -> object:
        return jit.trace(Pausing(pause), X, check_trace=False)

    if hasattr(jit := torch.jit, "trace"):
        assert while_parked(trace, lambda: jit._trace._trace_module_map) is None
    for name in {"_patch_autograd_grad", "_patch_engine_backward"} & vars(torch.compiler).keys():
        x = torch.ones((), requires_grad=True)
        differentiate = functools.partial(torch.autograd.grad, 2 * x, x)
        assert while_parked(inside(getattr(torch.compiler, name)), differentiate)[0] == 2


@race("serialized_blocks", "overlapping blocks of cudnn got mixed up")
def overlapping_blocks_of_cpp_settings() -> None:
    backends: Any = torch.backends
    table: dict[str, tuple[Callable[[bool], Any], Callable[[], Any]]] = {
        "cudnn": (backends.cudnn.flags, lambda: backends.cudnn.enabled),
        "mkldnn": (backends.mkldnn.flags, lambda: backends.mkldnn.enabled),
        "nnpack": (backends.nnpack.flags, torch._C._get_nnpack_enabled),
        "miopen": (lambda on: backends.miopen.flags(not on), lambda: backends.miopen.immediate),
        "precision": (
            lambda on: backends.flags("ieee" if on else "tf32"),
            lambda: backends.fp32_precision,
        ),
        "detect_anomaly": (
            torch.autograd.detect_anomaly,
            lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        ),
        "sparse checks": (
            lambda on: torch.sparse.check_sparse_tensor_invariants(not on),
            torch.sparse.check_sparse_tensor_invariants.is_enabled,
        ),
        "fuser": (
            lambda on: torch.jit._fuser.fuser("fuser1" if on else "none"),
            torch._C._jit_texpr_fuser_enabled,
        ),
    }
    for name, (make_block, read) in table.items():
        on, off = functools.partial(make_block, True), functools.partial(make_block, False)
        check_overlap(name, on, off, read)
        check_overlap(name, off, off, read)

    def detect(mode: bool, pause: Pause) -> bool:
        with torch.autograd.set_detect_anomaly(mode):
            pause()
            return torch.is_anomaly_enabled()

    seen = first_in_first_out(functools.partial(detect, True), functools.partial(detect, False))
    assert (seen, torch.is_anomaly_enabled()) == ((True, False), False)


@race("export_backends", "mkldnn stays off")
def export_beside_a_block_of_flags() -> None:
    flags = inside(lambda: torch.backends.mkldnn.flags(enabled=False))
    for pair in [(export, flags), (flags, export)]:
        first_in_first_out(*pair)
        assert torch._C._get_mkldnn_enabled(), "mkldnn stays off"


@race("profiler_sessions", "crashed|Kineto|lost events", slow=True)
def overlapping_profiles() -> None:
    def profile(operation: Callable[..., object], pause: Pause) -> set[str]:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as session:
            pause()
            operation(X)
        with tempfile.TemporaryDirectory() as folder:
            session.export_chrome_trace(str(path := Path(folder, "trace.json")))
            return set(re.findall(r"aten::\w+", path.read_text() if path.exists() else ""))

    works = [functools.partial(profile, operation) for operation in (torch.sin, torch.cos)]
    assert first_in_first_out(*works) == ({"aten::sin"}, {"aten::cos"}), "a profile lost events"


@race("cache_folder", "the cache folder was left changed")
def overlapping_fresh_caches() -> None:
    from torch._inductor.utils import fresh_cache

    def read() -> object:
        return os.environ.get("TORCHINDUCTOR_CACHE_DIR")

    inside(fresh_cache)(lambda: None)  # its imports set the variable
    before = read()
    first_in_first_out(inside(fresh_cache), inside(fresh_cache))
    assert read() == before, "the cache folder was left changed"


def _export_to_onnx(pause: Pause, **options: Any) -> None:
    torch.onnx.export(Pausing(pause).eval(), (X,), verbose=False, **options)


@race("onnx_export", "is_in_onnx_export reached", needs=_needs("onnxscript"), slow=True)
def flag_beside_an_onnx_export() -> None:
    seen = while_parked(_export_to_onnx, torch.onnx.is_in_onnx_export)
    assert not seen, "is_in_onnx_export reached another thread"


@race("onnx_torchscript", "is_in_onnx_export reached", needs=_needs("onnx"), slow=True)
def flag_beside_a_torchscript_onnx_export() -> None:
    def export_to_onnx(pause: Pause) -> None:
        _export_to_onnx(pause, f=io.BytesIO(), dynamo=False)

    seen = while_parked(export_to_onnx, torch.onnx.is_in_onnx_export)
    assert not seen, "is_in_onnx_export reached another thread"
    first_in_first_out(export_to_onnx, export_to_onnx)
