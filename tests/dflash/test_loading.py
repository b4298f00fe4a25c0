"""Drafters that other trainers wrote."""

import json

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from dflash_reference import InputError
from dflash_reference._drafters.config import FULL, SLIDING
from dflash_reference._formats.loading import load_drafter

from .drafters import edit_config, saved_drafter

BLOCKS = {"mask_token_id": 258, "target_layer_ids": [0, 2]}
YARN = {"rope_type": "yarn", "factor": 4.0}
ALL_LARGEST = {
    **dict.fromkeys(("hidden_size", "intermediate_size"), 2**24),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "head_dim"), 2**16),
}


@pytest.fixture
def folder(tmp_path):
    saved_drafter(tmp_path / "drafter")
    return tmp_path / "drafter"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"dflash_reference": {"format_version": 99}}, "newer release"),
        ({"dflash_reference": {"target": 5}}, "a name as target"),
        ({"speculators_config": {}}, "not in z-lab's"),
        ({"architectures": ["DominoDraftModel"]}, "DominoDraftModel"),
        ({"architectures": ["DFlash2DraftModel"]}, "has no 'conv_group_size'"),
        ({"dflash_config": {}}, "has no 'target_layer_ids'"),
        ({"dflash_config": {**BLOCKS, "mask_token_id": 999}}, "vocabulary"),
        ({"dflash_config": {**BLOCKS, "target_layer_ids": []}}, "one entry in target_layer_ids"),
        ({"dflash_config": {**BLOCKS, "block_size": 1}}, "block_size cannot be 1"),
        ({"dflash_config": {**BLOCKS, "conv_kernel_size": 2}}, "conv_kernel_size = 2"),
        ({"dflash_config": {**BLOCKS, "input_embedding_scale": 0}}, "scale cannot be 0"),
        ({"dflash_config": {**BLOCKS, "novelty": 3}}, "dflash_config.novelty = 3"),
        ({"dflash_config": {**BLOCKS, "causal": True}}, "dflash_config.causal"),
        ({"final_logit_softcapping": "30"}, "final_logit_softcapping cannot be '30'"),
        ({"attention_bias": True}, "k_proj.bias and 11 more cannot be found"),
        ({"attention_bias": "no"}, "attention_bias cannot be 'no'"),
        ({"mlp_bias": True}, "mlp_bias = true"),
        ({"hidden_act": "gelu"}, 'hidden_act = "gelu"'),
        ({"draft_vocab_size": 100}, "draft_vocab_size = 100"),
        ({"is_causal": "false"}, "is_causal cannot be"),
        ({"partial_rotary_factor": 0.25}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.25}}, "partial_rotary_factor"),
        ({"rope_parameters": {"mrope_section": [3, 3, 2]}}, "mrope_section"),
        ({"rope_parameters": None, "rope_theta": None}, "has no 'rope_theta'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "'dynamic' is not supported"),
        ({"rope_scaling": {"type": "yarn"}}, "yarn RoPE needs factor"),
        ({"rope_scaling": {**YARN, "factor": 0}}, "factor cannot be 0"),
        ({"rope_scaling": {**YARN, "mrope_interleaved": True}}, "mrope_interleaved"),
        ({"head_dim": "16"}, "head_dim cannot be '16'"),
        ({"num_key_value_heads": 3}, "multiple of num_key_value_heads"),
        ({"num_hidden_layers": 2}, "num_hidden_layers is 2"),
        ({"sliding_window": None}, "with a sliding_window"),
        ({"sliding_window": 3}, "a whole block"),
        ({"use_sliding_window": False}, "need use_sliding_window"),
        ({"intermediate_size": 9}, r"do not fit.*mlp.*48.* in place of .*9"),
        ({"intermediate_size": 10**30}, "intermediate_size cannot be 10+: the most is 16,777,216"),
        ({"hidden_size": 2**40}, "hidden_size cannot be"),
        ({"num_attention_heads": 2**60}, "num_attention_heads cannot be"),
        ({"num_hidden_layers": 10**6, "layer_types": None}, "num_hidden_layers cannot be"),
        ({"num_target_layers": 10**6}, "num_target_layers cannot be"),
        ({"dflash_config": {**BLOCKS, "block_size": 10**12}}, "block_size cannot be"),
        ({"sliding_window": 10**30}, "sliding_window cannot be"),
        ({"rope_parameters": {"rope_theta": 10**400}}, "rope_theta cannot be"),
        ({"rope_parameters": {"rope_theta": float("nan")}}, "rope_theta cannot be nan"),
        ({"rope_scaling": {**YARN, "factor": 10**400}}, "factor cannot be"),
        (ALL_LARGEST, "do not fit"),
    ],
)
def test_a_config_that_we_would_misread_is_refused_by_name(folder, changes, cause):
    edit_config(folder, **changes)
    with pytest.raises(InputError, match=cause):
        load_drafter(folder)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"lm_head.weight": torch.ones(1), "d2t": torch.ones(1)}, "d2t and 1 more would not be"),
        ({"norm.weight": None}, "norm.weight cannot be found"),
        ({"norm.weight": torch.ones(32, dtype=torch.int8)}, "norm.weight is in torch.int8"),
    ],
)
def test_tensors_that_we_would_misread_are_refused_by_name(folder, changes, cause):
    weights = {**load_file(folder / "model.safetensors"), **changes}
    kept = {name: weight.clone() for name, weight in weights.items() if weight is not None}
    save_file(kept, folder / "model.safetensors")
    with pytest.raises(InputError, match=cause):
        load_drafter(folder)


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("model.safetensors", "cannot load the drafter"),
        ("config.json", "not hold a JSON object"),
        ("mask_embedding.pt", "mask embedding of its own"),
    ],
)
def test_a_file_that_we_cannot_use_is_refused(folder, file, cause):
    (folder / file).write_text("[]")
    with pytest.raises(InputError, match=cause):
        load_drafter(folder)


def test_older_spellings_and_idle_settings_load_and_unknown_ones_are_named(folder, caplog):
    edit_config(
        folder,
        dflash_reference={},
        dflash_config={**BLOCKS, "conv_kernel_size": 0, "output_multiplier": 1.0},
        auto_map={"AutoModel": "dflash.DFlashDraftModel"},
        layer_types=None,
        max_window_layers=1,
        rope_parameters=None,
        rope_scaling={"type": "yarn", "factor": 4.0},
        novelty=3,
    )
    drafter, target, thinking = load_drafter(folder)
    assert (target, thinking) == (None, None)
    assert drafter.config.layer_types == (FULL, SLIDING, SLIDING)
    assert dict(drafter.config.rope_scaling) == {**YARN, "original_max_position_embeddings": 512}
    assert caplog.messages == [f"The drafter {folder} has settings that are ignored: novelty"]


def test_shards_are_joined(folder):
    weights = load_file(folder / "model.safetensors")
    files = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(weights)}
    for file in set(files.values()):
        save_file({name: weights[name] for name in files if files[name] == file}, folder / file)
    (folder / "model.safetensors").unlink()
    with pytest.raises(InputError, match="has neither"):
        load_drafter(folder)
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": files}))
    torch.testing.assert_close(load_drafter(folder).drafter.state_dict(), weights, atol=0, rtol=0)
    index.write_text(json.dumps({"weight_map": {"fc.weight": "../model-0.safetensors"}}))
    with pytest.raises(InputError, match="not in this folder"):
        load_drafter(folder)


def test_only_a_hub_name_that_is_no_folder_is_downloaded(folder, monkeypatch):
    asked = []

    def download(name, allow_patterns):
        asked.append(name)
        if name != "owner/drafter":
            raise OSError("404:\nno such model")
        return str(folder)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.chdir(folder.parent.parent)
    assert load_drafter("owner/drafter").target == "example/target"
    assert load_drafter(f"{folder.parent.name}/drafter").target == "example/target"
    with pytest.raises(InputError, match=r"not a drafter folder, nor .* hub: 404: no such model"):
        load_drafter("owner/typo")
    for name in ("./owner/drafter", "runs/first/drafter", "/owner/drafter"):
        with pytest.raises(InputError, match=r"no config\.json"):
            load_drafter(name)
    assert asked == ["owner/drafter", "owner/typo"]
