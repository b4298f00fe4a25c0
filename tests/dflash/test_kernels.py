"""Which kernels are bound. Small packages under the real names stand for good and bad builds."""

import dataclasses
import sys
import textwrap
import types

import pytest
import torch

from dflash_reference import InputError
from dflash_reference._commands import cli
from dflash_reference._target import kernels as bindings
from dflash_reference._target.diagnosis import Compiler, Diagnosis, Gpu, describe
from dflash_reference._target.kernels import Kernel
from dflash_reference._target.model import Target
from dflash_reference._target.placement import Placement
from tests.harness import in_fresh_process

GPU = torch.device("cuda", 0)
FLA = {
    "fla/ops/gated_delta_rule.py": """
        def chunk_gated_delta_rule(q, k, v): raise AssertionError("given CPU tensors")
        def fused_recurrent_gated_delta_rule(q, k, v): raise AssertionError("given CPU tensors")
    """,
    "fla/modules/causal_conv1d.py": "",
}
CONVOLUTION = {
    "causal_conv1d.py": """
        def causal_conv1d_fn(x, weight): raise AssertionError("given CPU tensors")
        def causal_conv1d_update(x, state, weight): raise AssertionError("given CPU tensors")
    """
}
BAD_FLA = {"fla.py": "import a_module_that_fla_needs"}
BAD_CONVOLUTION = {"causal_conv1d.py": "raise ImportError('undefined symbol: _ZN3c104cuda')"}
ABSENT = {"fla": None, "causal_conv1d": None}


def check_with_packages(packages, target, launch_error):
    """Return each kernel's state, the refusal, the notices with the flag, and a CPU result."""
    sys.path.insert(0, str(packages))
    sys.modules.update({name: None for name in ABSENT if not list(packages.glob(f"{name}*"))})
    bindings._launch_error = lambda devices: launch_error if devices else None

    from dflash_reference._target import info as module

    info, refusal, notices = module.TargetInfo(target), None, []
    module._log.warning = lambda text, *values: notices.append(text % values)
    info.check_kernels([torch.device("cpu")], allow_slow=False)
    try:
        info.check_kernels([GPU], allow_slow=False)
    except InputError as error:
        refusal = str(error)
    info.check_kernels([GPU], allow_slow=True)
    taps, _ = Target.load(info, Placement(torch.device("cpu"), torch.float32)).hidden_states(
        torch.arange(9), [2]
    )
    states = [kernel.state for kernel in bindings.inspect_kernels(info.modeling, [GPU])]
    return states, refusal, " ".join(notices), info.can_pack(GPU), bool(taps.isfinite().all())


@pytest.mark.parametrize(
    ("files", "launch_error", "states", "refused", "told"),
    [
        (FLA | CONVOLUTION, None, ("bound", "bound"), False, ""),
        (FLA | CONVOLUTION, "no kernel image", ("bound", "broken"), False, "runs in its place"),
        (FLA, None, ("bound", "missing"), False, "runs in its place"),
        (CONVOLUTION, None, ("missing", "bound"), True, "flash-linear-attention is missing"),
        (BAD_FLA | BAD_CONVOLUTION, None, ("broken", "broken"), True, "undefined symbol"),
    ],
    ids=["both", "built for other cards", "no convolution", "no fla", "import errors"],
)
def test_what_is_really_bound(target_folder, tmp_path, files, launch_error, states, refused, told):
    for name, source in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(source))
    if (tmp_path / "fla").is_dir():
        (tmp_path / "fla" / "__init__.py").touch()
    found, refusal, notices, packs, runs_on_cpu = in_fresh_process(
        check_with_packages, tmp_path, target_folder("qwen3_5"), launch_error
    )
    assert found == [states[0]] * 2 + [states[1]] * 2
    assert told in notices if told else not notices
    assert (refusal is not None) == refused == (not packs)
    assert not refused or all(text in refusal for text in (told, "pip install", "--allow-slow"))
    assert runs_on_cpu


def sm_120(**changes):
    kernels = [
        Kernel("torch_chunk_gated_delta_rule", bindings.FLA, "bound", "fla.ops"),
        Kernel("causal_conv1d_fn", bindings.CONVOLUTION, "broken", "no kernel image", True),
    ]
    found = Diagnosis(
        versions={},
        gpus=[Gpu("RTX PRO 6000", (12, 0), 96)],
        torch_cuda=(13, 0),
        cuda_home=None,
        home_nvcc=None,
        path_nvcc=Compiler("/opt/cuda 13/bin/nvcc", (13, 1)),
        kernels=kernels,
    )
    return dataclasses.replace(found, **changes)


@pytest.mark.parametrize(
    ("changes", "present", "absent"),
    [
        ({}, ["broken (no kernel image)", "SM 12.0", "CAUSAL_CONV1D_FORCE_BUILD=TRUE"], "export"),
        (
            {"cuda_home": "/old", "home_nvcc": Compiler("/old/bin/nvcc", (12, 4))},
            ["12.4 (/old/bin/nvcc), which cannot build", "export CUDA_HOME='/opt/cuda 13'"],
            "conda",
        ),
        ({"path_nvcc": None}, ["nvcc on PATH: none", "cuda-toolkit=13.0"], "reinstall torch"),
        ({"torch_cuda": (12, 6)}, ["torch for CUDA 12.8 or later"], "FORCE_BUILD"),
        ({"kernels": []}, ["CUDA_HOME: not set"], "To fix it"),
    ],
)
def test_the_doctor_gives_the_commands_that_fit_the_machine(changes, present, absent):
    report = describe(sm_120(**changes))
    assert [text for text in present if text not in report] == []
    assert absent not in report


def test_the_doctor_fails_only_if_a_gpu_would_run_slow_code(monkeypatch):
    slow = [Kernel("torch_chunk_gated_delta_rule", bindings.FLA, "missing", "")]
    statuses = []
    for found in (sm_120(), sm_120(kernels=slow), sm_120(kernels=slow, gpus=[])):
        monkeypatch.setattr(
            "dflash_reference._target.diagnosis.diagnose", lambda found=found: found
        )
        statuses.append(cli.run(["doctor"]))
    assert statuses == [0, 1, 0]


def test_the_doctor_names_a_driver_that_is_too_old(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert cli.run(["doctor"]) == 1
    assert "The driver has 8, so it is probably older" in capsys.readouterr().out


def test_a_dilated_convolution_is_left_to_the_reference_code():
    route = bindings._ByDevice(None, lambda *_, **__: "kernel", lambda *_, **__: "reference")
    rows = types.SimpleNamespace(is_cuda=True)
    assert [route(rows), route(rows, dilation=3)] == ["kernel", "reference"]


def test_the_doctor_reports_this_machine(capsys, monkeypatch, tmp_path):
    nvcc = tmp_path / "bin" / "nvcc"
    nvcc.parent.mkdir()
    nvcc.write_text("#!/bin/sh\necho Cuda compilation tools, release 11.8, V11.8.89\n")
    nvcc.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    cli.run(["doctor"])
    report = capsys.readouterr().out
    assert f"CUDA_HOME: {tmp_path}, nvcc: 11.8" in report
    assert sum(line.startswith(("torch_", "causal_conv1d_")) for line in report.splitlines()) == 4
