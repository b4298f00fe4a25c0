"""Stored formats. `tests/formats/` holds files of each released version, and never changes."""

import functools
import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

from dflash_reference import InputError, export, regenerate, train
from dflash_reference._formats.loading import load_drafter
from tests.harness import ROOT

from .runs import resume, train_until
from .tiny import counting_rows, decode_block, read_metrics, write_rows

VERSION_1 = ROOT / "tests" / "formats" / "v1"


def test_a_version_1_drafter_gives_the_output_that_it_gave_then():
    drafter, target, _ = load_drafter(VERSION_1 / "drafter")
    stored = load_file(VERSION_1 / "draft.safetensors")
    block = decode_block(drafter, stored["taps"], 3, stored["embedding"])
    torch.testing.assert_close(block, stored["block"], atol=1e-4, rtol=1e-4)
    assert target == "example/target"


def test_a_version_1_checkpoint_resumes(configure, caplog):
    config = configure(layers=1, taps=[1], steps=4)
    shutil.copytree(VERSION_1 / "checkpoints", config.out / "checkpoints")
    shutil.copy(VERSION_1 / "metrics.jsonl", config.out)
    # The tiny target is made anew, so its config and weights follow the installed releases.
    assert resume(config, accept_changes=True) == [3, 4]
    changes = set(re.findall(r"(?:although |; )(.*?) changed", caplog.text))
    assert changes <= {"the target's config", "the target's weights"}
    assert [row["step"] for row in read_metrics(config.out)] == [1, 2, 3, 4]
    assert load_drafter(config.out / "drafter").drafter.config.is_causal is None  # its own mask

    record = max(config.out.glob("checkpoints/*")) / "checkpoint.json"
    record.write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="a newer release wrote the checkpoint"):
        resume(config)


def test_a_run_from_before_the_choice_of_optimizer_resumes_with_adamw(configure, caplog):
    config = train_until(configure(), 2)
    path = max(config.out.glob("checkpoints/*")) / "checkpoint.json"
    document = json.loads(path.read_text())
    del document["settings"]["optimizer"]
    path.write_text(json.dumps(document))
    stored = config.out / "resolved-config.toml"
    stored.write_text(stored.read_text().replace('optimizer = "adamw"', ""))
    with pytest.raises(InputError, match="--optimizer changed from adamw to muon"):
        resume(config, optimizer="muon")
    assert resume(config) == [3, 4, 5, 6]
    assert "--optimizer" not in caplog.text


def test_a_run_writes_every_field_of_version_1(configure):
    config = configure("qwen3_5", steps=1)
    document = json.loads((train(config) / "config.json").read_text())
    assert document.keys() >= json.loads((VERSION_1 / "drafter" / "config.json").read_text()).keys()
    assert read_metrics(config.out)[0].keys() >= read_metrics(VERSION_1)[0].keys()


def test_the_export_is_in_z_labs_format(configure):
    folder = train(configure("qwen3_5", steps=0, taps=[2, 0], block_size=5))
    document = json.loads((folder / "config.json").read_text())
    assert document["architectures"] == ["DFlashDraftModel"]
    assert document["dflash_config"] == {
        "mask_token_id": 258,
        "target_layer_ids": [0, 2],
        "block_size": 5,
    }
    assert (document["block_size"], document["num_target_layers"]) == (5, 4)
    assert document["layer_types"] == ["sliding_attention", "full_attention"]
    assert (document["use_sliding_window"], document["sliding_window"]) == (True, 8)
    assert document["is_causal"] is False
    assert len({file.stat().st_mode for file in folder.iterdir()}) == 1

    per_layer = [f"self_attn.{name}_proj" for name in "qkvo"]
    per_layer += [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
    per_layer += [
        "self_attn.q_norm",
        "self_attn.k_norm",
        "input_layernorm",
        "post_attention_layernorm",
    ]
    names = [
        "fc",
        "hidden_norm",
        "norm",
        *(f"layers.{i}.{name}" for i in (0, 1) for name in per_layer),
    ]
    assert load_file(folder / "model.safetensors").keys() == {f"{name}.weight" for name in names}


def as_version_1(config):
    """Rewrite the newest checkpoint with the keys that version 1 had."""
    path = max(config.out.glob("checkpoints/*")) / "checkpoint.json"
    document = json.loads(path.read_text())
    inputs = document["inputs"]
    document["inputs"] = {
        "the data": "{rows} rows in {samples} samples, {digest}".format(**inputs["data"]),
        **({"the drafter of --init": inputs["init"]} if inputs["init"] else {}),
    }
    for part in ("config", "tokenizer", "chat template", "weights"):
        document["inputs"][f"the target's {part}"] = inputs[f"target_{part.replace(' ', '_')}"]
    path.write_text(json.dumps({**document, "format_version": 1}))


@pytest.mark.parametrize("warm_start", [False, True])
def test_every_check_of_a_version_1_checkpoint_still_holds(configure, target_folder, warm_start):
    config = train_until(configure(init=train(configure(steps=0)) if warm_start else None), 2)
    as_version_1(config)
    rows = write_rows(config.out / "other.jsonl", counting_rows(5))
    with pytest.raises(InputError, match="the data changed from rows 12, samples 12"):
        resume(config, data=rows)
    with pytest.raises(InputError, match="--architecture changed from dflash to dflash2"):
        resume(config, architecture="dflash2")
    with pytest.raises(InputError, match="the target's config changed"):
        resume(config, target=target_folder("qwen3"))
    assert resume(config) == [3, 4, 5, 6]


@pytest.mark.parametrize(
    ("table", "key"), [("inputs", "target_weights"), ("settings", "seed"), ("drafter", "head_dim")]
)
def test_a_key_that_a_checkpoint_lacks_counts_as_changed(configure, table, key):
    config = train_until(configure(), 1)
    path = max(config.out.glob("checkpoints/*")) / "checkpoint.json"
    document = json.loads(path.read_text())
    del document[table][key]
    path.write_text(json.dumps(document))
    with pytest.raises(InputError, match="changed from unrecorded"):
        resume(config)


def test_every_check_of_a_version_1_journal_still_holds(target_folder, data, tmp_path):
    out, journal = tmp_path / "out.jsonl", tmp_path / "out.jsonl.progress" / "journal"
    run = functools.partial(regenerate, target_folder(), data, out, max_new_tokens=3, device="cpu")
    run(limit=2)
    header, *rows = journal.read_text().splitlines(keepends=True)
    now = json.loads(header)["settings"]
    then = {"--server": "absent", "--target": now["target"], "--dtype": None, "--seed": 0}
    then |= {"--max-new-tokens": 3, "--temperature": 0.0, "--top-p": 1.0, "--top-k": None}
    then |= {"--thinking": None, "the default dtype": "float32"}
    for part in ("config", "tokenizer", "chat template", "weights"):
        then[f"the target's {part}"] = now[f"target_{part.replace(' ', '_')}"]

    def store(settings):
        journal.write_text(json.dumps({"format_version": 1, "settings": settings}) + "\n")
        with journal.open("a") as file:
            file.writelines(rows)

    for key in ("the target's weights", "the target's chat template", "--seed"):
        for settings in ({**then, key: 7}, {name: then[name] for name in then if name != key}):
            store(settings)
            with pytest.raises(InputError, match=f"{key} changed"):
                run(limit=3)
    store(then)
    assert run(limit=3, dtype="float32").new_rows == 1


@pytest.mark.parametrize("format", ["speculators", "transformers"])
def test_a_default_drafter_has_one_mask_that_every_format_can_express(configure, tmp_path, format):
    folder = train(configure(steps=0, layers=3, sliding_window=None))
    assert load_drafter(folder).drafter.config.causal_layers == [False] * 3
    assert export(folder, tmp_path / "out", format=format).is_dir()
