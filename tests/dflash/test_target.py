import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from dflash_reference import InputError
from dflash_reference._data.readers import read_conversations
from dflash_reference._target import TargetInfo
from dflash_reference._training.plan import attention_shape, make_plan, spread_taps

CPU = torch.device("cpu")


@pytest.mark.parametrize("kind", ["llama", "qwen3", "qwen3_5", "qwen3_5_nested"])
def test_tap_i_is_what_leaves_layer_i(target_folder, kind):
    target, outputs = TargetInfo(target_folder(kind)).load(CPU, torch.float32), []
    for layer in target.model.model.layers:
        layer.register_forward_hook(lambda _layer, _inputs, output: outputs.append(output[0]))
    ids = torch.arange(9)
    taps, final = target.hidden_states(ids, [2, 0])
    assert torch.equal(taps, torch.cat([outputs[2], outputs[0]], dim=-1))
    torch.testing.assert_close(target.ends.logits(final), target.model(ids[None]).logits[0])


def test_the_nested_layout_gives_its_own_embedding_and_head(target_folder):
    stored = load_file(target_folder("qwen3_5_nested") / "model.safetensors")
    ends = TargetInfo(target_folder("qwen3_5_nested")).load(CPU, torch.float32).ends
    assert torch.equal(ends.embedding, stored["model.language_model.embed_tokens.weight"])
    assert torch.equal(ends.head, stored["lm_head.weight"])


def test_a_head_that_would_stay_random_is_refused(target_folder, tmp_path):
    folder = shutil.copytree(target_folder("qwen3"), tmp_path / "target")
    weights = load_file(target_folder("qwen3") / "model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(InputError, match="missing, such as lm_head"):
        TargetInfo(folder).load(CPU, torch.float32)


def test_a_folder_without_a_tokenizer_is_refused(target_folder, tmp_path):
    ignore = shutil.ignore_patterns("tokenizer*")
    with pytest.raises(InputError, match="tokenizer"):
        TargetInfo(shutil.copytree(target_folder("qwen3"), tmp_path / "target", ignore=ignore))


def test_defaults_for_the_27b_are_those_of_its_published_drafter():
    config = transformers.Qwen3_5TextConfig(hidden_size=5120, num_attention_heads=24, head_dim=256)
    assert attention_shape(config) == (32, 8, 128)
    assert spread_taps(64, 5) == [1, 16, 31, 46, 61]


@pytest.mark.parametrize("depth", range(2, 12))
def test_default_taps_fit_shallow_targets(depth):
    taps = spread_taps(depth, 5)
    assert taps == sorted(set(taps))
    assert 0 <= taps[0] <= taps[-1] < depth - 1


def test_the_mask_token_is_a_spare_row(configure, data):
    plan = make_plan(configure(), read_conversations(data, need_answers=True))
    assert plan.drafter.mask_token_id == len(plan.target.tokenizer)
