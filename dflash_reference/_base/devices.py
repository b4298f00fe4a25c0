"""Which devices and precision to use on this machine."""

import logging
import re
from collections.abc import Iterable, Sequence

import torch

from .errors import InputError, one_line
from .launch import Launch

_log = logging.getLogger(__name__)

GIB = 2**30


def _gpu_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def has_own_gpus() -> bool:
    return _gpu_count() >= Launch.of_this_process().local_size


def _own_gpus() -> range:
    """Return this process's GPUs: those of a machine are split evenly among its processes."""
    launch = Launch.of_this_process()
    if not has_own_gpus():
        return range(_gpu_count())
    each = _gpu_count() // launch.local_size
    return range(launch.local_rank * each, (launch.local_rank + 1) * each)


def resolve_device(name: str | None, gpus: range | None = None) -> torch.device:
    """Parse and check a device's name. `cuda:N` counts within `gpus`, which by default are all."""
    gpus = range(_gpu_count()) if gpus is None else gpus
    if name is None:
        name = "cuda" if gpus else "cpu"
    match = re.fullmatch(r"cpu(?::0)?|(cuda)(?::(\d+))?", str(name).strip().lower())
    if not match:
        raise InputError(f"unknown device {name!r}: use cpu, cuda or cuda:N")
    if not match[1]:
        return torch.device("cpu")
    if (index := int(match[2] or 0)) >= len(gpus):
        who = "torch sees" if len(gpus) == _gpu_count() else "each process on this machine has"
        raise InputError(f"device {name} is not available: {who} {len(gpus)} CUDA device(s)")
    return torch.device("cuda", gpus[index])


def resolve_roles(
    target_names: Sequence[str] | None,
    drafter_names: Sequence[str] | None,
    may_be_absent: bool = False,
) -> tuple[list[torch.device], list[torch.device]]:
    """Return the target's and the drafter's devices.

    A role that lists none gets the GPUs that the other leaves, and shares only if none is left.
    If neither does, 3 GPUs in 8 train the drafter.
    """
    targets = _resolve_role("--target-devices", target_names or (), may_be_absent)
    drafters = _resolve_role("--drafter-devices", drafter_names or (), may_be_absent)
    present = [torch.device("cuda", index) for index in _own_gpus()] or [torch.device("cpu")]
    if not targets and not drafters:
        drafters = present[-max(round(len(present) * 3 / 8), 1) :]
    free = [device for device in present if device not in targets + drafters] or present[:1]
    return targets or free, drafters or free


def drafter_kind(names: Sequence[str] | None) -> str:
    """The type of device that would train the drafter, whether or not this machine has it."""
    return "cuda" if ("cuda" in str(names).lower() if names else _gpu_count()) else "cpu"


def _resolve_role(flag: str, names: Sequence[str], may_be_absent: bool) -> list[torch.device]:
    listed = names.split(",") if isinstance(names, str) else names
    devices = [
        resolve_device(name, range(2**7) if may_be_absent else _own_gpus()) for name in listed
    ]
    if len({device.type for device in devices}) > 1:
        raise InputError(f"{flag} mixes cpu and cuda: its threads must all compute alike")
    return devices


def resolve_dtype(name: str | None, device: torch.device) -> torch.dtype:
    default = "bfloat16" if device.type == "cuda" else "float32"
    return {"float32": torch.float32, "bfloat16": torch.bfloat16}[name or default]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def cpu_has_fast_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def has_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def check_cpu_compiler() -> None:
    from torch._inductor import cpp_builder, exc

    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        remedy = "install g++, or set CXX"
        raise InputError(f"--compile on the CPU needs a C++ compiler: {remedy}") from None


def make_current(device: torch.device) -> None:
    """Set this thread's current device, where Triton launches wherever the tensors are."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def on_device(device: torch.device) -> torch.cuda.device:
    """Set this thread's current device for a `with` block."""
    return torch.cuda.device(device if device.type == "cuda" else -1)


def gpus_among(devices: Iterable[torch.device]) -> list[torch.device]:
    return [device for device in dict.fromkeys(devices) if device.type == "cuda"]


def has_triton(device: torch.device) -> bool:
    """Whether Triton's kernels run on a device. On a GPU, this warns if they do not."""
    if device.type != "cuda":
        return False
    try:
        from triton.runtime import driver

        with on_device(device):
            driver.active.get_current_target()  # which builds a module with the C compiler
    except Exception as error:
        _log.warning(
            "Decoding is several times slower, as Triton does not work here: %s. It needs its "
            "package and a C compiler.",
            one_line(error).rstrip("."),
        )
        return False
    return True
