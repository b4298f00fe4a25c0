"""The `export` command and the model cards. test_peers.py checks the numbers."""

import json
import shlex
import shutil

import pytest
import torch
import transformers
import yaml
from markdown_it import MarkdownIt

from dflash_reference import InputError
from dflash_reference._commands.cli import run
from dflash_reference._commands.export import export
from dflash_reference._formats import saving
from dflash_reference._formats.loading import load_drafter
from dflash_reference._target.info import TargetInfo

from .drafters import ALL_FULL, ROPES, edit_config, read_config, saved_drafter
from .runs import after_each_call
from .tiny import VOCABULARY, make_drafter, make_tokenizer

ODD_NAME = 'it\'s $(a) "b" <i>c\n```\n# d'


@pytest.fixture
def source(target_folder, tmp_path):
    saved_drafter(tmp_path / "drafter", target_folder(), **ALL_FULL)
    return tmp_path / "drafter"


def read_card(folder):
    """The header, the code blocks, and all the rest."""
    _, header, body = (folder / "README.md").read_text().split("---\n", 2)
    tokens = MarkdownIt().parse(body)
    code = [token.content.removesuffix("\n") for token in tokens if token.type == "fence"]
    prose = " ".join(token.content for token in tokens if token.type != "fence")
    return yaml.safe_load(header), code, prose


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_our_own_format_loses_nothing(target_folder, tmp_path, dtype):
    source, changes = tmp_path / "drafter", {"is_causal": False, **ROPES["yarn-tuned"]}
    drafter = make_drafter(**changes)
    target = TargetInfo(target_folder())
    saving.save_drafter(source, drafter.config, drafter.state_dict(), target, dtype, False)
    out = tmp_path / "new" / "out"
    assert run(["export", "--drafter", str(source), "--out", str(out)]) == 0

    assert list(out.parent.iterdir()) == [out]
    assert out.stat().st_mode == source.stat().st_mode
    for name in ("config.json", "model.safetensors", "README.md"):
        assert (out / name).read_bytes() == (source / name).read_bytes()
    loaded = load_drafter(out)
    assert (loaded.drafter.config, loaded.thinking) == (drafter.config, False)
    torch.testing.assert_close(loaded.drafter.state_dict(), drafter.to(dtype).state_dict())


@pytest.mark.parametrize("taps", [[2, 2], [0.0, 2.0]])
def test_taps_that_an_engine_would_misread_are_refused(source, tmp_path, taps):
    edit_config(source, dflash_config={"mask_token_id": 258, "target_layer_ids": taps})
    with pytest.raises(InputError, match="must be distinct whole numbers"):
        export(source, tmp_path / "out")


def test_the_target_can_be_replaced_by_one_that_fits(source, target_folder, tmp_path):
    edit_config(source, dflash_reference=None)
    with pytest.raises(InputError, match="give --target"):
        export(source, tmp_path / "out")
    edit_config(source, dflash_reference={"target": str(tmp_path / "gone")})
    with pytest.raises(InputError, match=r"does not exist.*has moved, give --target"):
        export(source, tmp_path / "out")
    with pytest.raises(InputError, match="the drafter needs"):
        export(source, tmp_path / "out", target=target_folder("gpt2"))
    nested = target_folder("qwen3_5_nested")
    out = export(source, tmp_path / "out", format="speculators", target=nested)
    assert read_config(out)["speculators_config"]["verifier"] == {
        "name_or_path": str(nested.resolve()),
        "architectures": ["Qwen3_5ForConditionalGeneration"],
    }


@pytest.mark.parametrize(
    ("format", "kind", "cause"),
    [("speculators", "phi", "bias of the target's head"), ("transformers", "gemma3_text", "scale")],
)
def test_a_format_that_would_change_the_targets_ends_is_refused(
    source, tmp_path, format, kind, cause
):
    sizes = {"hidden_size": 32, "vocab_size": VOCABULARY, "num_hidden_layers": 4}
    config = transformers.AutoConfig.for_model(kind, num_attention_heads=4, **sizes)
    for part in (config, make_tokenizer()):
        part.save_pretrained(tmp_path / "target")
    with pytest.raises(InputError, match=f"cannot express.*{cause}"):
        export(source, tmp_path / "out", format=format, target=tmp_path / "target")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"format": "gguf"}, "--format must be dflash or"),
        ({"out": ""}, "--out is empty"),
        ({"out": "drafter"}, "already exists"),
        ({"out": "drafter/config.json/out"}, "not a writable folder"),
        ({"drafter": ".."}, "no config.json or checkpoint"),
    ],
)
def test_bad_arguments_are_named(source, monkeypatch, changes, cause):
    monkeypatch.chdir(source.parent)
    with pytest.raises(InputError, match=cause):
        export(**{"drafter": "drafter", "out": "out", **changes})


def test_no_folder_of_the_users_is_touched_even_if_it_appears_late(source, tmp_path, monkeypatch):
    def make(name):
        (tmp_path / name).mkdir()
        (tmp_path / name / "notes").touch()

    make("out.partial")
    after_each_call(monkeypatch, saving, "write_text", lambda *_: make("out"))
    with pytest.raises(OSError, match="cannot write the drafter"):
        export(source, tmp_path / "out")
    assert {path.name for path in tmp_path.iterdir()} == {"drafter", "out", "out.partial"}
    assert [path.name for path in tmp_path.glob("out*/*")] == ["notes", "notes"]


def test_the_card_counts_a_block_as_each_engine_does_and_quotes_the_name(tmp_path):
    saved_drafter(tmp_path / "drafter", ODD_NAME, thinking=False, is_causal=False)
    header, (name, *commands), prose = read_card(tmp_path / "drafter")
    vllm, sglang, dflash, llama_cpp = map(shlex.split, commands)
    assert name == vllm[2] == sglang[4] == dflash[4] == llama_cpp[2] == ODD_NAME
    assert llama_cpp[-2:] == ["--spec-draft-n-max", "3"]
    assert json.loads(vllm[-1]) == {"method": "dflash", "model": ".", "num_speculative_tokens": 3}
    assert sglang[-2:] == ["--speculative-num-draft-tokens", "4"]
    assert dflash[-3:-1] == ["--reasoning", "off"]
    assert "<i>" not in prose
    assert "base_model" not in header

    saved_drafter(tmp_path / "drafter", "Qwen/Qwen3-8B")
    assert read_card(tmp_path / "drafter")[0]["base_model"] == "Qwen/Qwen3-8B"


def test_the_cards_script_for_transformers_runs(
    source, target_folder, tmp_path, monkeypatch, capsys
):
    target = shutil.copytree(target_folder(), tmp_path / ODD_NAME)
    out = export(source, tmp_path / "out", format="transformers", target=target)
    _, (_, script), _ = read_card(out)
    monkeypatch.chdir(out)
    assert "<i>" not in script
    exec(script.replace("'/path/to/target'", repr(str(target))), names := {})
    assert names["output"].shape[1] > names["inputs"]["input_ids"].shape[1]
    assert "How many primes" in capsys.readouterr().out
