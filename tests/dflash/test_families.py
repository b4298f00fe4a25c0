"""Targets beyond Llama and Qwen. `tools/sweep_targets.py` tries all that transformers has."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

from dflash_reference import InputError, evaluate, train
from dflash_reference._data.rows import Conversation
from dflash_reference._decoding.speculator import Speculator
from dflash_reference._drafters.backbone import LogitTransform
from dflash_reference._drafters.cross_entropy import LinearCrossEntropy
from dflash_reference._target.info import TargetInfo
from dflash_reference._target.model import Target
from dflash_reference._target.placement import Placement
from dflash_reference._target.taps import TapReader

from .runs import after_each_call, plan_for
from .tiny import CHAT_TEMPLATE, distance, make_drafter, make_tokenizer

CPU = torch.device("cpu")
START, END = 256, 257
TEXT = torch.arange(40, 70)


def load(folder):
    return Target.load(TargetInfo(folder), Placement(CPU, torch.float32))


@pytest.mark.parametrize(
    ("kind", "transform"),
    [
        ("granite", LogitTransform(scale=1 / 16)),
        ("cohere", LogitTransform(scale=0.25)),
        ("minicpm3", LogitTransform(input_scale=0.25)),
        ("gemma4", LogitTransform(cap=3.0)),
        ("gemma4_moe_nested", LogitTransform(cap=3.0)),
        ("gemma3n", LogitTransform(cap=3.0)),
        ("gemma3_nested", LogitTransform()),
        ("qwen3_vl", LogitTransform()),
    ],
)
def test_soft_labels_are_the_targets_own_distribution(target_folder, kind, transform):
    target = load(target_folder(kind))
    assert target.info.logit_transform == transform  # found without the weights
    ((taps, final),) = TapReader(target, [2, 0], True).read([TEXT.numpy().astype(np.int32)])
    assert distance(taps, target.hidden_states(TEXT, [2, 0])[0]) < 1e-5

    rows = torch.arange(0, 264, 2)
    frozen = target.embed_and_head.with_head_rows(rows).to(CPU, torch.float32)
    hidden = torch.randn(len(TEXT), 32, generator=torch.Generator().manual_seed(0))
    losses, _ = LinearCrossEntropy(frozen)(hidden, final, torch.ones(len(TEXT)))
    own = target.model(input_ids=TEXT[None]).logits[0, :, rows].softmax(-1)
    assert distance(losses, F.cross_entropy(frozen.logits(hidden), own, reduction="none")) < 1e-5


def test_a_transform_that_the_loaded_model_contradicts_is_not_used(target_folder):
    target = load(target_folder("granite"))
    target.model.config.logits_scaling = 8.0
    assert target.embed_and_head.transform is None


def test_soft_labels_are_refused_where_the_head_does_more(configure):
    assert TargetInfo(configure("bert_decoder").target).logit_transform is None
    with pytest.raises(InputError, match="Use --labels data"):
        train(configure("bert_decoder", labels="target"))


def test_drafts_are_verified_against_the_scaled_distribution(target_folder, monkeypatch):
    target, seen = load(target_folder("granite")), []
    speculator = Speculator(target, make_drafter())
    speculator.sampler = sampler = type(speculator.sampler)(temperature=1.0)
    after_each_call(monkeypatch, type(sampler), "verify", lambda _, *args: seen.append(args))
    speculator._stop_tokens = set()
    first, *_ = speculator.speculate(TEXT.tolist(), 5)
    logits, drafts = seen[0]
    own = target.logits(torch.cat([TEXT, torch.tensor(first), drafts.tokens]))[len(TEXT) :]
    assert distance(logits, own) < 1e-4


@pytest.mark.parametrize("kind", ["gemma4", "mistral3"])
def test_train_then_decode(configure, data, kind):
    drafter = train(configure(kind, steps=1, labels="target"))
    assert evaluate(drafter, data, limit=1, max_new_tokens=8).identical == 1


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("bert", "it is not causal"),
        ("opt_projected", "as wide as its layers"),
        ("one_layer", "only one layer"),
    ],
)
def test_a_target_that_cannot_have_a_drafter_is_refused(configure, kind, reason):
    with pytest.raises(InputError, match=rf"\A.*{reason}.*\Z"):
        train(configure(kind))


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [("t5", "encoder-decoder"), ("paligemma", "both ways"), ("moshi", "window"), ("vit", "not a")],
)
def test_a_config_is_enough_to_refuse(tmp_path, model_type, reason):
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=reason):
        TargetInfo(tmp_path)


def test_threads_do_not_share_the_frequencies_that_longrope_overwrites(target_folder):
    target = load(target_folder("phi3_longrope"))
    before = target.model.model.rotary_emb.inv_freq.clone()
    target.shallow_copy().logits(torch.arange(40))
    assert torch.equal(target.model.model.rotary_emb.inv_freq, before)


ONLY_PARTS = "{% for p in m.content | selectattr('type', 'eq', 'text') %}{{ p.text }}{% endfor %}"


@pytest.mark.parametrize("content", ["{{ m.content }}", ONLY_PARTS], ids=["strings", "parts"])
def test_the_processors_chat_template_is_used(target_folder, tmp_path, content):
    ignore = shutil.ignore_patterns("chat_template*")
    folder = shutil.copytree(target_folder("gemma3_nested"), tmp_path / "target", ignore=ignore)
    template = CHAT_TEMPLATE.replace("{{ m.content }}", content)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    info = TargetInfo(folder)
    ids = info.prompt_ids(Conversation.of_prompt("Hello"), 1)
    assert info.tokenizer.decode(ids) == "<start>u\nHello<end>\n<start>a\n"


@pytest.fixture
def other_eos(target_folder, tmp_path):
    """A target whose end of turn is in its template alone, and whose last token also stops."""
    folder = shutil.copytree(target_folder(), tmp_path / "target")
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<eos>"})
    tokenizer.add_tokens([f"<{each}>" for each in range(259, 264)], special_tokens=True)
    tokenizer.save_pretrained(folder)
    transformers.GenerationConfig(eos_token_id=[258, 263]).save_pretrained(folder)
    return folder


def test_the_templates_end_of_turn_stops_decoding(other_eos):
    assert load(other_eos).stop_tokens == {END, 258, 263}


def test_the_default_mask_token_is_no_stop_token(configure, other_eos):
    assert plan_for(configure(target=other_eos)).drafter.mask_token_id == 262


@pytest.mark.parametrize(
    ("token", "warning"),
    [(END, "ends the target's turn"), (263, "ends the"), (START, "occurs in the data"), (260, "")],
)
def test_a_mask_token_that_is_in_use_is_warned_of(configure, other_eos, caplog, token, warning):
    plan_for(configure(target=other_eos, mask_token_id=token))
    assert ("--mask-token-id" in caplog.text) == bool(warning)
    assert warning in caplog.text
