"""Whether this machine can run a hybrid target at full speed, and the commands to get it there."""

import importlib
import importlib.metadata
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

from .kernels import CONVOLUTION, FLA, Kernel, inspect_kernels

_PACKAGES = ("torch", "triton", "transformers", FLA, CONVOLUTION)
_HYBRID_MODELING = "transformers.models.qwen3_5.modeling_qwen3_5"
# Cards from this compute capability on need at least this CUDA.
_CUDA_FOR_CARDS = {(12, 1): (13, 0), (12, 0): (12, 8), (10, 3): (13, 0), (10, 0): (12, 8)}

Version = tuple[int, int]


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: Version
    gib: float


@dataclass(frozen=True)
class Compiler:
    path: str
    version: Version | None  # None if it does not run


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    versions: dict[str, str | None]
    gpus: list[Gpu]
    unusable_gpus: int = 0
    torch_cuda: Version | None
    cuda_home: str | None
    home_nvcc: Compiler | None  # which a build uses, if CUDA_HOME is set
    path_nvcc: Compiler | None
    kernels: list[Kernel]

    @property
    def oldest_cuda(self) -> Version:
        """The oldest CUDA that supports all of the GPUs."""
        return max((_cuda_for(gpu.capability) for gpu in self.gpus), default=(0, 0))

    @property
    def is_healthy(self) -> bool:
        """Whether torch can use every GPU, with fast kernels. Without a GPU, none are needed."""
        is_fast = all(kernel.is_fast for kernel in self.kernels)
        return not self.unusable_gpus and (is_fast or not self.gpus)


def diagnose() -> Diagnosis:
    # The count comes from the driver, and can show cards that this torch cannot use.
    count, usable = torch.cuda.device_count(), torch.cuda.is_available()
    devices = [torch.device("cuda", index) for index in range(count if usable else 0)]
    gpus = map(torch.cuda.get_device_properties, devices)
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    packages = {name: _installed(name) for name in _PACKAGES}
    return Diagnosis(
        versions={"Python": platform.python_version(), **packages},
        gpus=[Gpu(gpu.name, (gpu.major, gpu.minor), gpu.total_memory / 2**30) for gpu in gpus],
        unusable_gpus=count - len(devices),
        torch_cuda=_version_in(torch.version.cuda or "", r"(\d+)\.(\d+)"),
        cuda_home=home,
        home_nvcc=_compiler(shutil.which("nvcc", path=Path(home, "bin"))) if home else None,
        path_nvcc=_compiler(shutil.which("nvcc")),
        kernels=inspect_kernels(importlib.import_module(_HYBRID_MODELING), devices),
    )


def describe(found: Diagnosis) -> str:
    versions = (f"{name} {version or 'missing'}" for name, version in found.versions.items())
    lines = [", ".join(versions)]
    lines += [
        f"cuda:{index}: {gpu.name}, SM {_dotted(gpu.capability)}, {gpu.gib:.0f} GiB"
        for index, gpu in enumerate(found.gpus)
    ] or ["GPUs: torch can use none"]
    if found.unusable_gpus:
        lines.append(
            f"The driver has {found.unusable_gpus}, so it is probably older than torch's CUDA. "
            "nvidia-smi shows the newest that it runs: update it, or install a torch for that."
        )
    lines.append(f"torch's CUDA: {_dotted(found.torch_cuda) if found.torch_cuda else 'none'}")
    lines.append(f"nvcc on PATH: {_describe_compiler(found.path_nvcc, found.torch_cuda)}")
    at_home = f"{found.cuda_home}, nvcc: {_describe_compiler(found.home_nvcc, found.torch_cuda)}"
    lines.append(f"CUDA_HOME: {at_home if found.cuda_home else 'not set'}")
    for kernel in found.kernels:
        stand_in = f"; the convolution of {FLA} stands in" if kernel.has_stand_in else ""
        lines.append(f"{kernel.function}: {kernel.state} ({kernel.detail}){stand_in}")
    if commands := _remedies(found):
        elsewhere = "Only hybrid targets on a GPU need these kernels. To install them there:"
        heading = "To fix it:" if found.gpus else elsewhere
        lines += ["", heading, *(f"  {command}" for command in commands)]
    return "\n".join(lines)


def _remedies(found: Diagnosis) -> list[str]:
    pip = f"{shlex.quote(sys.executable)} -m pip install"
    states = {kernel.package: kernel.state for kernel in found.kernels if kernel.state != "bound"}
    needed = found.oldest_cuda
    if found.torch_cuda and found.torch_cuda < needed:
        return [
            f"# These cards need a torch for CUDA {_dotted(needed)} or later",
            f"{pip} --upgrade --force-reinstall torch",
        ]
    commands = []
    if FLA in states and found.versions.get("triton") is None:
        commands.append(f"{pip} triton")
    if states.get(FLA) == "missing":
        commands.append(f"{pip} {FLA}")
    elif FLA in states:
        commands.append(f"{pip} --upgrade --force-reinstall --no-deps {FLA} fla-core einops")
    if CONVOLUTION in states:
        commands += [
            f"# {CONVOLUTION}, from source: no wheel fits some torch builds and cards (SM 12.0)",
            *_toolkit_remedies(found),
            f"{pip} ninja packaging setuptools wheel",
            f"CAUSAL_CONV1D_FORCE_BUILD=TRUE {pip} --force-reinstall --no-deps --no-cache-dir "
            f"--no-build-isolation --no-binary {CONVOLUTION} {CONVOLUTION}",
        ]
    return commands


def _toolkit_remedies(found: Diagnosis) -> list[str]:
    """Return commands that select a toolkit of torch's major version, which extensions need."""
    if (wanted := found.torch_cuda) is None:
        return ["# First install a torch that was built for CUDA"]

    def fits(nvcc: Compiler | None) -> bool:
        version = nvcc.version if nvcc else None
        return version is not None and version[0] == wanted[0] and version >= found.oldest_cuda

    if fits(found.home_nvcc if found.cuda_home else found.path_nvcc):
        return []
    if found.path_nvcc and fits(found.path_nvcc):
        return [f"export CUDA_HOME={shlex.quote(str(Path(found.path_nvcc.path).parents[1]))}"]
    folder = f'"$HOME/cuda-{_dotted(wanted)}"'
    return [
        f"conda create --yes --prefix {folder} -c conda-forge cuda-toolkit={_dotted(wanted)}",
        f"export CUDA_HOME={folder}",
        'export CPATH="$CUDA_HOME/targets/$(uname -m)-linux/include"',
    ]


def _cuda_for(capability: Version) -> Version:
    return next((cuda for card, cuda in _CUDA_FOR_CARDS.items() if capability >= card), (0, 0))


def _installed(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _compiler(path: str | None) -> Compiler | None:
    if path is None:
        return None
    try:
        result = subprocess.run([path, "--version"], capture_output=True, text=True, timeout=30)
        version = _version_in(result.stdout, r"release (\d+)\.(\d+)")
    except (OSError, subprocess.TimeoutExpired):
        version = None
    return Compiler(os.path.realpath(path), version)


def _describe_compiler(nvcc: Compiler | None, torch_cuda: Version | None) -> str:
    if nvcc is None:
        return "none"
    if nvcc.version is None:
        return f"{nvcc.path} does not run"
    differs = torch_cuda and nvcc.version[0] != torch_cuda[0]
    caveat = ", which cannot build for this torch" if differs else ""
    return f"{_dotted(nvcc.version)} ({nvcc.path}){caveat}"


def _version_in(text: str, pattern: str) -> Version | None:
    match = re.search(pattern, text)
    return (int(match[1]), int(match[2])) if match else None


def _dotted(version: Version) -> str:
    return ".".join(map(str, version))
