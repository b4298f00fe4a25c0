"""Loading only a target's embedding, final norm and head."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from dflash_reference import InputError
from dflash_reference._target.info import TargetInfo
from dflash_reference._target.without_layers import load_without_layers

from .tiny import make_tokenizer


def outer_modules(folder):
    return load_without_layers(TargetInfo(folder), torch.float32)


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "qwen3_5_nested", "gpt2"])
@torch.no_grad()
def test_three_modules_give_the_logits_and_no_other_shard_is_opened(kind, target_folder, tmp_path):
    """Tied and untied heads, a wrapper's keys, Gemma's kind of norm, and a norm with a bias."""
    source = target_folder(kind)
    (architecture,) = json.loads((source / "config.json").read_text())["architectures"]
    whole = getattr(transformers, architecture).from_pretrained(source)
    for weight in whole.parameters():
        weight += 0.1 * torch.randn_like(weight)
    whole.save_pretrained(tmp_path, max_shard_size=100)
    make_tokenizer().save_pretrained(tmp_path)
    model, seen = TargetInfo(tmp_path).load_model(), []
    norm = model.transformer.ln_f if kind == "gpt2" else model.model.norm
    norm.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))
    logits = model(torch.arange(9)[None]).logits[0]
    files = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    wanted = ("embed_tokens.", "wte.", "model.norm.", "ln_f.", "lm_head.")
    needed = {file for key, file in files.items() if any(part in key for part in wanted)}
    assert len(needed) < 5 < len(set(files.values()))
    for file in set(files.values()) - needed:
        (tmp_path / file).unlink()

    frozen, final_norm = outer_modules(tmp_path)
    assert torch.equal(frozen.embedding, model.get_input_embeddings().weight)
    assert frozen.head.is_set_to(frozen.embedding) == (kind in ("llama", "gpt2"))
    torch.testing.assert_close(frozen.logits(final_norm(seen[0])), logits)


@pytest.fixture
def changed(target_folder, tmp_path):
    def changed(changes):
        shutil.copytree(target_folder("qwen3"), tmp_path, dirs_exist_ok=True)
        weights = load_file(target_folder("qwen3") / "model.safetensors") | changes
        kept = {name: weight for name, weight in weights.items() if weight is not None}
        save_file(kept, tmp_path / "model.safetensors")
        return tmp_path

    return changed


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"lm_head.weight_scale": torch.ones(1)}, "weight_scale shows a quantized module"),
        ({"lm_head.weight": torch.ones(264, 32, dtype=torch.int8)}, "stored as torch.int8"),
        ({"lm_head.weight": None}, "no lm_head.weight"),
        ({"model.norm.weight": torch.ones(3)}, r"shape \[3\]"),
    ],
)
def test_what_would_load_wrongly_is_refused(changed, changes, cause):
    with pytest.raises(InputError, match=cause):
        outer_modules(changed(changes))


def test_the_fingerprint_follows_the_three_modules_and_not_the_layers(changed):
    def fingerprint(changes):
        return outer_modules(changed(changes)).fingerprint()

    assert fingerprint({}) == fingerprint({"model.layers.0.mlp.up_proj.weight": None})
    assert fingerprint({}) != fingerprint({"lm_head.weight": torch.ones(264, 32)})
    assert fingerprint({}) != fingerprint({"model.norm.weight": torch.zeros(32)})
