"""Spreading a target, copies between devices, and `--dry-run`."""

import dataclasses
import re

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from dflash_reference import InputError, evaluate, regenerate, train
from dflash_reference._base import copies
from dflash_reference._base.devices import GIB
from dflash_reference._commands import cli
from dflash_reference._commands.train import dry_run
from dflash_reference._settings.decoding import DeviceSettings
from dflash_reference._target.info import TargetInfo
from dflash_reference._target.model import Target
from dflash_reference._target.placement import place, place_for_decoding
from dflash_reference._training import target_options

from .runs import assert_same_result, plan_for, resume, train_until
from .tiny import read_metrics

GPUS = [torch.device("cuda", index) for index in range(5)]


@pytest.mark.parametrize(
    ("size", "listed", "expected", "told"),
    [
        (10, [0, 0, 1], [[0], [0], [1]], ""),
        (11, [0, 1, 2, 3], [[0, 1], [2, 3]], "spread over cuda:0 and cuda:1; and over cuda:2"),
        (11, [0, 1, 2, 3, 4], [[0, 1], [2, 3, 4]], "spread over"),
        (25, [0, 1], [[0, 1]], "5 of the target's 25 GiB stay in host memory"),
        (11, [0, 0], [[0]], "1 of the target's 11 GiB stay in host memory"),
    ],
)
def test_a_target_takes_the_fewest_gpus_that_hold_it(caplog, size, listed, expected, told):
    caplog.set_level("INFO")
    found = place(size * GIB, [GPUS[index] for index in listed], torch.bfloat16, lambda _: 10 * GIB)
    assert [[gpu.index for gpu in each.devices] for each in found] == expected
    assert all(bool(each.budgets) == (size > 10) for each in found)
    assert told in caplog.text if told else not caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["llama", "qwen3", "mistral_sliding", "adapter"])
def test_a_target_across_the_gpu_and_the_host_changes_nothing(
    configure, target_folder, data, tmp_path, caplog, kind
):
    if kind == "adapter":
        from .test_adapted_targets import save_adapter

        save_adapter(target_folder(), tmp_path / "adapter")
    target = tmp_path / "adapter" if kind == "adapter" else target_folder(kind)
    spread = {"dtype": "float32", "target_gib": 150_000 / GIB}
    train(whole := configure(target=target, labels="target"))
    config = train_until(configure(target=target, labels="target"), 2)
    resume(config, target_devices=["cuda"], **spread)  # which also compares the fingerprints
    assert "stay in host memory" in caplog.text
    assert_same_result(config, whole, exactly=False)

    model = Target.load(
        info := TargetInfo(target), place_for_decoding(info, DeviceSettings(**spread))
    ).model
    assert {weight.device.type for weight in model.parameters()} == {"cuda", "meta"}
    assert evaluate(config.out / "drafter", data, limit=2, **spread).identical == 1
    for name, where in {"a": {"device": "cpu"}, "b": spread}.items():
        regenerate(target, data, tmp_path / f"{name}.jsonl", max_new_tokens=8, **where)
    assert (tmp_path / "a.jsonl").read_text() == (tmp_path / "b.jsonl").read_text()


@pytest.fixture
def corrupt(monkeypatch):
    monkeypatch.setattr(copies, "_corrupt", found := set())
    return found


def test_only_the_pairs_that_corrupt_data_are_avoided(corrupt, monkeypatch, caplog):
    """These GPUs keep their data on the host, and a direct copy from 1 to 0 gives zeros."""
    at = {}

    def to(tensor, device):
        moved = tensor * ((at.get(id(tensor)), device) != (GPUS[1], GPUS[0]))
        at.clear()
        at[id(moved)] = device
        return moved

    monkeypatch.setattr(torch.Tensor, "to", to)
    copies.check_copies([(source, other) for source in GPUS[:3] for other in GPUS[:3]])
    assert corrupt == {(GPUS[1], GPUS[0])}
    assert "from cuda:1 to cuda:0 are corrupt, so they go through the host" in caplog.text

    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, _: tensor * 0)
    with pytest.raises(InputError, match="between the host and cuda:3 are corrupt"):
        copies.check_copies([(GPUS[3], torch.device("cpu"))])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_copies_over_a_corrupt_pair_stop_at_the_host(corrupt, monkeypatch, mode):
    hops = []

    class Hops(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if func.overloadpacket.__name__ in ("copy_", "_to_copy", "to"):
                source = args[1] if func is torch.ops.aten.copy_.default else args[0]
                hops.append(f"{source.device} {result.device}")
            elif func is torch.ops.aten._foreach_copy_.default:
                hops.append(f"{args[1][0].device} {args[0][0].device}")
            return result

    stream = type("Stream", (), {"wait_stream": lambda *_: None})()
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
    corrupt.add((torch.device("meta"), GPUS[0]))
    with FakeTensorMode(), mode():
        bad, good = torch.empty(3, device="meta"), torch.empty(3, device=GPUS[0])
        with Hops(), copies.safe_copies():
            torch.ops.aten.to.device(bad, GPUS[0], torch.float32)
            torch.ops.aten.copy_(good, bad)
            torch._foreach_copy_([good], [bad])
            torch.ops.aten.copy_(bad, good)
    assert hops == ["meta cpu", "cpu cuda:0"] * 3 + ["cuda:0 meta"]


@pytest.mark.gpu
def test_training_through_the_host_gives_the_same_result(configure, corrupt):
    corrupt.add((GPUS[0], GPUS[0]))
    on_gpu = {"target_devices": ["cuda"], "drafter_devices": ["cuda"] * 2, "compile": False}
    train(plain := configure())
    train(config := configure(dtype="float32", position_weights="decay", **on_gpu))
    losses = [[row["loss"] for row in read_metrics(each.out)] for each in (config, plain)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


def test_a_dry_run_foretells_steps_and_disk_without_weights(configure, monkeypatch):
    config = configure(steps=None, epochs=2, save_every=2, keep_checkpoints=9, dry_run=True)
    with monkeypatch.context() as patch:
        patch.delattr(Target, "load")
        expected = dry_run(config)
        train(config)
    assert not config.out.exists()
    train(dataclasses.replace(config, dry_run=False))
    rows = read_metrics(config.out)
    assert (expected.steps, expected.tokens) == (len(rows), sum(row["tokens"] for row in rows))
    written = sum(path.stat().st_size for path in config.out.rglob("*") if path.is_file())
    assert sum(expected.disk.values()) == pytest.approx(written, rel=0.15)


def test_a_dry_run_plans_for_gpus_that_this_machine_lacks(target_folder, data, tmp_path, capsys):
    flags = "--target-devices cuda:20,cuda:21 --drafter-devices cuda:22 --dry-run --target-gib 1e-4"
    files = ["--target", target_folder(), "--data", data, "--out", tmp_path / "out"]
    assert cli.run(["train", *map(str, files), *flags.split()]) == 0
    places = re.findall(r"(?m)^(\S+): [\d,]", capsys.readouterr().out)
    assert places == ["Steps", "cuda:20", "cuda:21", "cuda:22", "Host", "Disk"]


@pytest.mark.parametrize(
    ("kind", "changes", "has_graphs"),
    [
        ("qwen3", {}, True),
        ("qwen3_5", {}, True),
        ("qwen3_moe", {}, False),
        ("gpt2", {}, False),
        ("qwen3", {"dtype": "float32"}, False),
        ("qwen3", {"cuda_graphs": False}, False),
        ("qwen3", {"target_gib": 1e-4}, False),
    ],
)
def test_a_dense_target_that_fits_replays_graphs(
    configure, target_folder, kind, changes, has_graphs
):
    devices = {"target_devices": ["cuda:20", "cuda:21"], "drafter_devices": ["cuda:22"]}
    settings = {"dtype": "bfloat16", "cuda_graphs": True, "compile": True, **devices, **changes}
    plan = plan_for(configure(target=target_folder(kind), dry_run=True, **settings))
    assert plan.target_graphs == has_graphs


def test_each_target_thread_on_a_gpu_needs_room_for_its_graphs(configure, monkeypatch):
    def has_graphs(threads, **changes):
        devices = {"target_devices": ["cuda:20"] * threads, "drafter_devices": ["cuda:21"]}
        return plan_for(
            configure(dry_run=True, cuda_graphs=True, **devices, **changes)
        ).target_graphs

    def room_on(_gpu, reserved, most_gib):
        return most_gib * GIB if most_gib else 2 * GIB - reserved

    monkeypatch.setattr(target_options, "pass_bytes", lambda *_: GIB)
    monkeypatch.setattr(target_options, "room_on", room_on)
    assert [has_graphs(1), has_graphs(2), has_graphs(2, target_gib=1)] == [True, False, False]
