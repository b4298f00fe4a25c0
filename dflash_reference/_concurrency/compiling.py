"""How this package uses torch.compile, and the library's patches that it needs for that."""

import contextlib
import importlib
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import Any

import torch

import torch_threadsafe_compile

from .._base.errors import InputError

_GRAPHS_PER_THREAD = 8  # of one function: a few shapes, and room to spare
_TO_COMPILE = (
    *("compile_turn", "compiler_flags", "config", "dispatch_mode_flags", "first_call"),
    *("fx_module_methods", "fx_tracing_flag", "inductor_turn"),
)
_ON_GPUS = ("inductor_tuning", "triton_autotuner", "triton_tuning")
FOR_CUDA_GRAPHS = ("cuda_capture",)


def compile_copy(function: Any, **options: Any) -> Callable[..., Any]:
    """Compile a copy: Dynamo counts graphs by code object, and earlier runs' must not count."""
    copy = FunctionType(
        function.__code__.replace(),
        function.__globals__,
        argdefs=function.__defaults__,
        closure=function.__closure__,
    )
    return torch.compile(copy, **options)  # type: ignore[no-any-return]


@contextlib.contextmanager
def compiler_settings(threads: int) -> Iterator[None]:
    """Make shapes static unless marked, and too many graphs an error in place of eager code.

    Then kernels do not depend on which thread compiled first.
    """
    import torch._functorch.config

    limit = _GRAPHS_PER_THREAD * threads
    with (
        torch._dynamo.config.patch(
            automatic_dynamic_shapes=False,
            recompile_limit=limit,
            accumulated_recompile_limit=limit,
            fail_on_recompile_limit_hit=True,
        ),
        # Norms and the gated activation are redone in backward, inside kernels that run anyway.
        torch._functorch.config.patch(ban_recompute_materialized_backward=False),
    ):
        yield


def missing_patches(names: Iterable[str]) -> list[str]:
    """Describe those of the library's patches that are not in force."""
    status = torch_threadsafe_compile.status()
    return [
        f"{name} is {status[name]['state']} ({status[name]['reason']})"
        for name in names
        if status[name]["state"] in ("skipped", "untested", "unsupported")
    ]


def require_patches(*, on_gpu: bool, cuda_graphs: bool) -> None:
    """Raise unless the patches that a compiled run needs are in force."""
    importlib.import_module("torch._inductor.compile_fx")  # a patch is pending until its import
    if missing := missing_patches(_TO_COMPILE + _ON_GPUS * on_gpu + FOR_CUDA_GRAPHS * cuda_graphs):
        raise InputError(
            "Target and drafter threads cannot compile safely, because torch_threadsafe_compile's "
            f"patch {'; '.join(missing)}. See what is wrong with `python -m "
            "torch_threadsafe_compile doctor`. On the CPU, --no-compile needs no patch."
        )
