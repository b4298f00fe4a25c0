import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from dflash_reference import InputError
from dflash_reference._base.devices import resolve_roles
from dflash_reference._target.info import TargetInfo
from dflash_reference._target.model import Target
from dflash_reference._target.placement import Placement
from dflash_reference._training.drafter_shape import attention_shape, spread_taps

from .runs import plan_for

CPU = torch.device("cpu")


@pytest.mark.parametrize("kind", ["llama", "qwen3", "qwen3_5", "qwen3_5_nested", "mamba"])
def test_tap_i_is_what_leaves_layer_i(target_folder, kind):
    target, outputs = (
        Target.load(TargetInfo(target_folder(kind)), Placement(CPU, torch.float32)),
        [],
    )
    for layer in target.model.base_model.layers:
        layer.register_forward_hook(lambda _layer, _inputs, output: outputs.append(output[0]))
    ids = torch.arange(9)
    taps, final = target.hidden_states(ids, [2, 0])
    assert torch.equal(taps, torch.cat([outputs[2], outputs[0]], dim=-1))
    torch.testing.assert_close(
        target.embed_and_head.logits(final), target.model(ids[None]).logits[0]
    )


def test_the_nested_layout_gives_its_own_embedding_and_head(target_folder):
    stored = load_file(target_folder("qwen3_5_nested") / "model.safetensors")
    frozen = Target.load(
        TargetInfo(target_folder("qwen3_5_nested")), Placement(CPU, torch.float32)
    ).embed_and_head
    assert torch.equal(frozen.embedding, stored["model.language_model.embed_tokens.weight"])
    assert torch.equal(frozen.head, stored["lm_head.weight"])


def test_a_head_that_would_stay_random_is_refused(target_folder, tmp_path):
    folder = shutil.copytree(target_folder("qwen3"), tmp_path / "target")
    weights = load_file(target_folder("qwen3") / "model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(InputError, match="missing, such as lm_head"):
        Target.load(TargetInfo(folder), Placement(CPU, torch.float32))


def test_a_folder_without_a_tokenizer_is_refused(target_folder, tmp_path):
    ignore = shutil.ignore_patterns("tokenizer*")
    with pytest.raises(InputError, match="tokenizer"):
        TargetInfo(shutil.copytree(target_folder("qwen3"), tmp_path / "target", ignore=ignore))


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("config.json", '"hidden_size": 32', '"hidden_size": "32"'),
        ("config.json", '"intermediate_size": 64', '"intermediate_size": 65'),
        ("tokenizer.json", '"BPE"', '"other"'),
    ],
)
def test_a_broken_target_gets_one_line(target_folder, tmp_path, file, old, new):
    path = shutil.copytree(target_folder(), tmp_path / "target") / file
    path.write_text(path.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")
    with pytest.raises(InputError, match=r"\Acannot load the target .*\Z"):
        Target.load(TargetInfo(path.parent), Placement(CPU, torch.float32))


@pytest.mark.parametrize(
    ("gpus", "listed", "expected"),
    [
        (8, (None, None), ([0, 1, 2, 3, 4], [5, 6, 7])),
        (1, (None, None), ([0], [0])),
        (4, (None, ["cuda:0", "cuda:0"]), ([1, 2, 3], [0, 0])),
        (3, (["cuda:0", "cuda:2"], None), ([0, 2], [1])),
        (1, (["cuda"], None), ([0], [0])),
    ],
)
def test_default_devices_avoid_the_listed_ones(monkeypatch, gpus, listed, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert tuple([device.index for device in role] for role in resolve_roles(*listed)) == expected


def test_defaults_for_the_27b_are_those_of_its_published_drafter():
    config = transformers.Qwen3_5TextConfig(hidden_size=5120, num_attention_heads=24, head_dim=256)
    assert attention_shape(config) == (32, 8, 128)
    assert spread_taps(64, 5) == [1, 16, 31, 46, 61]


@pytest.mark.parametrize("depth", range(2, 12))
def test_default_taps_fit_shallow_targets(depth):
    taps = spread_taps(depth, 5)
    assert taps == sorted(set(taps))
    assert 0 <= taps[0] <= taps[-1] < depth - 1


def test_the_mask_token_is_a_spare_row(configure):
    plan = plan_for(configure())
    assert plan.drafter.mask_token_id == len(plan.target.tokenizer)
