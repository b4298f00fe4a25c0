"""Which engines are said to serve a target and a drafter, in the log and in the model card."""

import logging
import re
from types import SimpleNamespace

import pytest
import torch
import transformers

from dflash_reference import train
from dflash_reference._formats.engines import log_engines, verdicts
from dflash_reference._formats.saving import save_drafter
from dflash_reference._formats.support import ENGINES, LLAMA_CPP, SGLANG, SUPPORT, VLLM

from .drafters import LLAMA_CPP_MISREADS, LLAMA_CPP_READS, read_config
from .tiny import make_drafter

PROGRAMS = "vllm serve", "sglang.launch_server", "dflash generate", "llama-server"


def target_of(architecture, adapter=False):
    config = {"architectures": architecture and [architecture]}
    return SimpleNamespace(name="/models/target", stored_config=config, adapter=adapter)


@pytest.fixture
def announce(tmp_path, caplog):
    """Return the log and the card."""
    caplog.set_level(logging.INFO, "dflash_reference")

    def announce(target):
        drafter = make_drafter(is_causal=False)
        log_engines(drafter.config, target)
        save_drafter(tmp_path / "d", drafter.config, drafter.state_dict(), target, torch.float32)
        return caplog.text, (tmp_path / "d" / "README.md").read_text()

    return announce


@pytest.mark.parametrize(
    ("architecture", "served"),
    [
        ("Qwen3ForCausalLM", [True, True, True, True]),
        ("Qwen2ForCausalLM", [True, False, True, False]),
        ("Qwen3_5ForConditionalGeneration", [True, True, False, True]),
        ("GraniteForCausalLM", [True, False, True, True]),
        ("Gemma3ForCausalLM", [False, False, True, False]),
    ],
)
def test_only_engines_that_serve_the_target_get_a_command(announce, architecture, served):
    log, card = announce(target_of(architecture))
    assert [program in card for program in PROGRAMS] == served
    assert card.count(": no, as ") == served.count(False)
    assert [bool(re.search(f"{engine}.*: yes", log)) for engine in ENGINES] == served


@pytest.mark.parametrize("architecture", ["NovelForCausalLM", None])
def test_an_unknown_architecture_is_said_to_be_unknown(announce, architecture):
    log, card = announce(target_of(architecture))
    assert re.search("WARNING.*\n  vLLM.*llama.cpp.*: unknown", log)
    assert card.count(": unknown, as ") == len(ENGINES)


def test_an_adapter_is_merged_first(announce):
    log, card = announce(target_of("LlamaForCausalLM", adapter=True))
    assert "merge" in log
    assert "vllm serve /path/to/merged-target" in card
    assert "/models/target" not in card


@pytest.mark.parametrize("name", LLAMA_CPP_READS)
def test_llama_cpp_gets_the_drafters_that_it_computes_rightly(name):
    config = make_drafter(**LLAMA_CPP_READS[name]).config
    assert verdicts(config, target_of("LlamaForCausalLM"))[LLAMA_CPP].can_serve


@pytest.mark.parametrize("name", LLAMA_CPP_MISREADS)
def test_llama_cpp_gets_no_drafter_that_it_would_miscompute(name):
    found = verdicts(make_drafter(**LLAMA_CPP_MISREADS[name]).config, target_of("LlamaForCausalLM"))
    assert [found[engine].can_serve for engine in (VLLM, SGLANG, LLAMA_CPP)] == [True, True, False]
    assert name.partition("-")[0] in found[LLAMA_CPP].reason


def test_the_table_has_a_verdict_for_each_engine_and_transformers_names():
    assert {len(row) for row in SUPPORT.values()} == {len(ENGINES)}
    if transformers.__version__.startswith("5.27"):  # earlier releases lack some
        assert SUPPORT.keys() <= set(dir(transformers))


def test_a_run_names_the_engines_and_marks_the_embedding_as_unscaled(configure, caplog):
    caplog.set_level(logging.INFO, "dflash_reference")
    folder = train(configure("qwen2", steps=0))
    assert "Serving Qwen2ForCausalLM with this drafter" in caplog.text
    assert "sglang.launch_server" not in (folder / "README.md").read_text()
    assert read_config(folder)["input_embedding_scale"] == 1
