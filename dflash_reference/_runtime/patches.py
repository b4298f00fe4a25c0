"""The library's patches without which our threads cannot compile safely."""

import importlib

import torch_threadsafe_compile

from .._errors import InputError

_TO_COMPILE = (
    *("compile_turn", "compiler_flags", "config", "dispatch_mode_flags", "first_call"),
    *("fx_module_methods", "fx_tracing_flag", "inductor_turn"),
)
_ON_GPUS = ("inductor_tuning", "triton_autotuner", "triton_tuning")
_FOR_CUDA_GRAPHS = (
    *("cublas_workspaces", "cuda_capture", "cuda_graph_generator", "cuda_graph_inputs"),
    "cuda_graph_trees",
)


def require_patches(*, on_gpu: bool, cuda_graphs: bool) -> None:
    """Raise unless the patches that a compiled run needs are in force."""
    importlib.import_module("torch._inductor.compile_fx")  # a patch is pending until its import
    if cuda_graphs:
        importlib.import_module("torch._inductor.cudagraph_trees")
    status = torch_threadsafe_compile.status()
    missing = [
        f"{name} is {status[name]['state']} ({status[name]['reason']})"
        for name in _TO_COMPILE + _ON_GPUS * on_gpu + _FOR_CUDA_GRAPHS * cuda_graphs
        if status[name]["state"] in ("skipped", "untested", "unsupported")
    ]
    if missing:
        raise InputError(
            "Target and drafter threads cannot compile safely, because torch_threadsafe_compile's "
            f"patch {'; '.join(missing)}. See what is wrong with `python -m "
            "torch_threadsafe_compile doctor`. On the CPU, --no-compile needs no patch."
        )
