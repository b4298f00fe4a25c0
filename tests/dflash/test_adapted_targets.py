"""Targets that are PEFT adapters, or quantized."""

import json
import shutil
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from dflash_reference import InputError, evaluate, regenerate, train
from dflash_reference._target.info import TargetInfo
from dflash_reference._target.model import Target
from dflash_reference._target.placement import Placement, weight_bytes

from .runs import resume, train_until
from .tiny import VOCABULARY, distance, make_tokenizer

peft = pytest.importorskip("peft")
IDS = torch.arange(40, 52)
ADAPTERS = {
    "lora": {"target_modules": "all-linear"},
    "dora": {"target_modules": ["q_proj", "down_proj"], "use_dora": True},
    "tied head": {"target_modules": ["lm_head", "v_proj"]},
    "tied embedding": {"target_modules": ["embed_tokens"]},
    "saved head": {"target_modules": ["o_proj"], "modules_to_save": ["lm_head"]},
    "more tokens": {"target_modules": ["o_proj"], "modules_to_save": ["embed_tokens", "lm_head"]},
}


def load(folder, device="cpu", dtype=torch.float32):
    return Target.load(TargetInfo(folder), Placement(torch.device(device), dtype))


def save_adapter(base, folder, kind="lora", loader=transformers.AutoModelForCausalLM):
    """Return the logits of the adapted model, as peft itself runs it."""
    torch.manual_seed(0)
    model = loader.from_pretrained(base)
    if kind == "more tokens":
        model.resize_token_embeddings(VOCABULARY + 8, mean_resizing=False)
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=16, **ADAPTERS[kind]))
    for weight in filter(lambda weight: weight.requires_grad, tuned.parameters()):
        weight.data += 0.1 * torch.randn_like(weight)
    tuned.save_pretrained(folder)
    return tuned.eval()(IDS[None]).logits[0]


def logits_through_the_frozen_head(target):
    return target.embed_and_head.logits(target.hidden_states(IDS, [1])[1])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_is_merged_into_the_model_that_peft_runs(target_folder, tmp_path, kind):
    expected = save_adapter(target_folder(), tmp_path, kind)
    target = load(tmp_path)
    assert target.is_plain
    assert target.info.config.vocab_size == expected.shape[1]
    assert distance(logits_through_the_frozen_head(target), expected) < 1e-4


def test_an_adapter_of_a_whole_vision_model_reaches_its_text_model(target_folder, tmp_path):
    loader = transformers.AutoModelForImageTextToText
    expected = save_adapter(target_folder("qwen3_5_nested"), tmp_path, loader=loader)
    assert distance(logits_through_the_frozen_head(load(tmp_path)), expected) < 1e-4


@pytest.mark.parametrize("kind", ["lora", "dora"])
def test_an_adapter_beside_its_base_is_never_ignored(target_folder, tmp_path, monkeypatch, kind):
    folder = shutil.copytree(target_folder(), tmp_path / "both")
    expected = save_adapter(target_folder(), folder, kind)
    assert distance(logits_through_the_frozen_head(load(folder)), expected) < 1e-4
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(InputError, match="pip install peft"):
        load(folder)


def test_an_adapter_that_cannot_be_applied_whole_is_refused(target_folder, tmp_path):
    save_adapter(target_folder(), tmp_path)
    path = tmp_path / "adapter_config.json"
    stored = json.loads(path.read_text())
    for changes, cause in [
        ({"target_modules": ["q_proj"]}, "does not fit"),
        ({"base_model_name_or_path": str(tmp_path / "gone")}, "correct base_model_name_or_path"),
        ({"num_virtual_tokens": 4}, "changes the prompt"),
    ]:
        path.write_text(json.dumps(stored | changes))
        with pytest.raises(InputError, match=cause):
            load(tmp_path)


def test_a_resumed_run_tells_another_adapter_from_another_dtype(configure, target_folder, tmp_path):
    save_adapter(target_folder(), tmp_path / "first")
    save_adapter(target_folder(), tmp_path / "second", "dora")
    config = train_until(configure(target=tmp_path / "first", steps=2), 1)
    with pytest.raises(InputError, match="the target's weights changed"):
        resume(config, target=tmp_path / "second")
    assert resume(config, dtype="bfloat16") == [2]


@pytest.mark.parametrize(
    ("change", "is_beside"),
    [({"lora_alpha": 32}, False), ({"use_rslora": True}, False), ({"lora_alpha": 32}, True)],
)
def test_resuming_refuses_a_rescaled_adapter(
    configure, target_folder, data, tmp_path, change, is_beside
):
    folder = tmp_path / "adapter"
    if is_beside:
        shutil.copytree(target_folder(), folder)
    save_adapter(target_folder(), folder)
    config = train_until(configure(target=folder, steps=2), 1)
    job, flags = (folder, data, tmp_path / "answers.jsonl"), {"max_new_tokens": 2, "device": "cpu"}
    regenerate(*job, limit=2, **flags)
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InputError, match=r"the target's (adapter )?config changed"):
        resume(config)
    with pytest.raises(InputError, match=r"the target's (adapter )?config changed"):
        regenerate(*job, **flags)


def test_a_run_that_lacks_its_adapters_fingerprint_resumes(configure, target_folder, tmp_path):
    save_adapter(target_folder(), folder := shutil.copytree(target_folder(), tmp_path / "both"))
    config = train_until(configure(target=folder, steps=2), 1)
    path = max(config.out.glob("checkpoints/*")) / "checkpoint.json"
    document = json.loads(path.read_text())
    del document["inputs"]["target_adapter"]
    path.write_text(json.dumps(document))
    assert resume(config) == [2]


@pytest.mark.parametrize("dry_run", [False, True])
def test_hidden_states_refuse_an_adapter(configure, target_folder, tmp_path, dry_run):
    save_adapter(target_folder(), folder := tmp_path / "adapter")
    with pytest.raises(InputError, match="PEFT adapter: merge it"):
        train(configure(target=folder, hidden_states=tmp_path, dry_run=dry_run))


def save_fp8(base, folder):
    shutil.copytree(base, folder)
    weights = load_file(folder / "model.safetensors")
    for name in [name for name in weights if name.endswith("proj.weight")]:
        weights[f"{name}_scale_inv"] = torch.full(
            [size // 16 for size in weights[name].shape], 0.25
        )
        weights[name] = (4 * weights[name]).to(torch.float8_e4m3fn)
    save_file(weights, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    (folder / "config.json").write_text(json.dumps(config))


def save_nf4_with_its_head(base, folder):
    pytest.importorskip("bitsandbytes")
    how = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "llm_int8_skip_modules": []}
    config = transformers.BitsAndBytesConfig(**how)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        base, quantization_config=config, device_map="cpu"
    )
    assert model.lm_head.weight.dtype == torch.uint8
    for part in (model, make_tokenizer()):
        part.save_pretrained(folder)


@pytest.mark.skipif(torch.cuda.is_available(), reason="FP8 is only dequantized without a GPU")
@pytest.mark.parametrize("save", [save_fp8, save_nf4_with_its_head])
def test_a_quantized_target_trains_and_decodes(configure, target_folder, data, tmp_path, save):
    save(target_folder("qwen3"), folder := tmp_path / "small")
    target = load(folder)
    assert (
        distance(logits_through_the_frozen_head(target), target.model(IDS[None]).logits[0]) < 1e-4
    )
    assert weight_bytes(target.info, torch.float32) < 0.6 * 4 * 55_000
    regenerate(folder, data, tmp_path / "answers.jsonl", max_new_tokens=6, limit=4)
    config = configure(target=folder, data=tmp_path / "answers.jsonl", steps=1, labels="target")
    assert evaluate(train(config), data, limit=1, max_new_tokens=8).identical == 1


def test_an_adapter_stays_beside_quantized_weights(target_folder, tmp_path):
    save_nf4_with_its_head(target_folder("qwen3"), tmp_path / "small")
    expected = save_adapter(tmp_path / "small", tmp_path / "adapter")
    assert distance(logits_through_the_frozen_head(load(tmp_path / "adapter")), expected) < 1e-4


def test_threads_share_weights_that_are_not_parameters(target_folder):
    target = load(target_folder())
    target.model.lm_head.register_buffer("qweight", torch.zeros(4, dtype=torch.int32))
    other = target.shallow_copy().model.lm_head
    assert other is not target.model.lm_head
    assert other.qweight is target.model.lm_head.qweight
