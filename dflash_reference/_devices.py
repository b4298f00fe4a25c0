"""Which devices and precision to use on this machine."""

import re
from collections.abc import Sequence

import torch

from ._config import DTYPES, DType, check_setting
from ._errors import InputError


def _gpu_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def resolve_device(name: str | None) -> torch.device:
    gpus = _gpu_count()
    if name is None:
        name = "cuda" if gpus else "cpu"
    match = re.fullmatch(r"cpu(?::0)?|(cuda)(?::(\d+))?", str(name).strip().lower())
    if not match:
        raise InputError(f"unknown device {name!r}: use cpu, cuda or cuda:N")
    if not match[1]:
        return torch.device("cpu")
    if (index := int(match[2] or 0)) >= gpus:
        raise InputError(f"device {name} is not available: torch sees {gpus} CUDA device(s)")
    return torch.device("cuda", index)


def resolve_roles(
    target_names: Sequence[str] | None, drafter_names: Sequence[str] | None
) -> tuple[list[torch.device], list[torch.device]]:
    """Return the target's and the drafter's devices.

    A role that lists none gets the GPUs that the other leaves, and shares only if none is left.
    If neither does, 3 GPUs in 8 train the drafter.
    """
    targets = _resolve_role("--target-devices", target_names or ())
    drafters = _resolve_role("--drafter-devices", drafter_names or ())
    gpus = _gpu_count()
    present = [torch.device("cuda", index) for index in range(gpus)] or [torch.device("cpu")]
    if not targets and not drafters:
        drafters = present[-max(round(len(present) * 3 / 8), 1) :]
    free = [device for device in present if device not in targets + drafters] or present[:1]
    return targets or free, drafters or free


def _resolve_role(flag: str, names: Sequence[str]) -> list[torch.device]:
    devices = list(map(resolve_device, names.split(",") if isinstance(names, str) else names))
    if len({device.type for device in devices}) > 1:
        raise InputError(f"{flag} mixes cpu and cuda: its threads must all compute alike")
    return devices


def resolve_dtype(name: DType | None, device: torch.device) -> torch.dtype:
    check_setting("dtype", name, choices=DTYPES)
    default = "bfloat16" if device.type == "cuda" else "float32"
    return {"float32": torch.float32, "bfloat16": torch.bfloat16}[name or default]


def has_fast_bfloat16(device: torch.device) -> bool:
    return device.type == "cuda" or torch.cpu._is_avx512_bf16_supported()


def has_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def check_cpu_compiler() -> None:
    from torch._inductor import cpp_builder, exc

    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        raise InputError(
            "--compile on the CPU needs a C++ compiler: install g++, or set CXX"
        ) from None


def make_current(device: torch.device) -> None:
    """Triton launches on the calling thread's current device, wherever the tensors are."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
