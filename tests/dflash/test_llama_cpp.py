"""Our drafters in llama.cpp, converted and served by the commands of their model cards.

`make test-peers` builds it, and names its folder in LLAMA_CPP.
"""

import os
import re
import shutil
from pathlib import Path

import pytest
import torch

from benchmarks import llama_server
from dflash_reference import evaluate, regenerate, train
from dflash_reference._formats import engines
from dflash_reference._target.info import TargetInfo
from dflash_reference._target.model import Target
from dflash_reference._target.placement import Placement

from .drafters import LLAMA_CPP_MISREADS, LLAMA_CPP_READS, saved_drafter
from .test_peers import by_name, our_drafts
from .tiny import make_drafter

LLAMA_CPP = Path(os.environ.get("LLAMA_CPP", "")).resolve()
pytestmark = pytest.mark.skipif(
    "LLAMA_CPP" not in os.environ, reason="needs llama.cpp: make test-peers"
)

PROMPTS = [list(range(40, 43)), list(range(60, 90))]  # inside the window, 6, and far past it
NEW_TOKENS = 32
NEW_PARTS = {
    "dflash2": ["attention_conv.kernel_projection", "mlp_conv.kernel_projection", "_codebook"],
    "dspark": ["markov_w2"],
}


@pytest.fixture(scope="module")
def target(target_folder, tmp_path_factory):
    """The converter refuses a BPE tokenizer that it does not know, but takes any SentencePiece."""
    import sentencepiece

    folder = shutil.copytree(target_folder("qwen3"), tmp_path_factory.mktemp("llama") / "target")
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["abc"]), model_writer=file, model_type="char", minloglevel=2
        )
    return Target.load(TargetInfo(folder), Placement(torch.device("cpu"), torch.float32))


@pytest.fixture(scope="module")
def converted_target(tmp_path_factory):
    return tmp_path_factory.mktemp("gguf") / "target.gguf"


@pytest.fixture
def served(target, converted_target, tmp_path, monkeypatch):
    """Return a function that serves a new drafter, and gives it with the blocks that it drafted."""
    monkeypatch.setenv("LLAMA_BATCH_DEBUG", "1")  # logs the tokens of each pass

    def served(changes):
        drafter = saved_drafter(folder := tmp_path / "drafter", target.info.name, **changes)
        commands = llama_server.card_commands(LLAMA_CPP, folder, target.info.name)
        if not converted_target.exists():
            llama_server.convert(commands[0], converted_target.parent, float32=True)
        shutil.copy(converted_target, folder)
        llama_server.convert(commands[1], folder, float32=True)
        with llama_server.serve([*commands[2], "-v", "-t", "1"], folder, float32=True) as client:
            texts = [each + llama_server.complete(client, each, NEW_TOKENS) for each in PROMPTS]
        return drafter, list(verified_blocks((folder / "server.log").read_text(), texts))

    return served


def verified_blocks(log, texts):
    """Yield each verification pass's text through its anchor, and its drafts."""
    for text, request in zip(texts, log.split("processing task, is_child")[1:], strict=True):
        for each in request.split("generate_draft:")[1:]:
            count, position = map(int, re.search(r"#draft=(\d+), pos_next=(\d+)", each).groups())
            anchor, *drafts = map(int, re.findall(r"\d: id = +(\d+) \(", each)[: 1 + count])
            assert anchor == text[position]
            yield text[: position + 1], drafts


def differing(blocks, drafter, target):
    """Return the blocks whose drafts are not `drafter`'s. An answer's last ones are cut short."""

    def ours(text):
        return our_drafts(drafter, target, torch.tensor(text), len(text) - 1).tokens.tolist()

    return [(text, drafts) for text, drafts in blocks if drafts != ours(text)[: len(drafts)]]


@by_name(LLAMA_CPP_READS)
def test_it_drafts_what_we_do(served, target, changes):
    drafter, blocks = served(changes)
    assert sum(len(drafts) == drafter.config.draft_count for _, drafts in blocks) >= 20
    assert differing(blocks, drafter, target) == []

    # The comparison must notice a window that is off by one, and a part that does nothing.
    if window := drafter.config.used_window:
        assert differing(blocks, make_drafter(**changes | {"sliding_window": window + 1}), target)
    for part in NEW_PARTS.get(drafter.config.architecture, []):
        weights = drafter.state_dict()
        lacking = make_drafter(**changes)
        lacking.load_state_dict({name: each * (part not in name) for name, each in weights.items()})
        assert differing(blocks, lacking, target), part


@by_name(LLAMA_CPP_MISREADS)
def test_it_fails_on_the_drafters_that_we_say_it_cannot_serve(served, target, monkeypatch, changes):
    monkeypatch.setattr(engines, "_misread_by_llama_cpp", lambda _: None)
    try:
        drafter, blocks = served(changes)
    except RuntimeError as error:
        assert "error loading model" in str(error)
    else:
        assert differing(blocks, drafter, target)


def test_the_benchmark_finds_evals_acceptance_length_in_the_server(
    target, configure, data, tmp_path, capsys
):
    answers, limit = tmp_path / "answers.jsonl", {"max_new_tokens": NEW_TOKENS}
    regenerate(target.info.name, data, answers, **limit)
    settings = {"architecture": "dspark", "steps": 60, "learning_rate": 1e-2}
    drafter = train(configure(target=target.info.name, data=answers, **settings))
    expected = evaluate(drafter, data, dtype="float32", **limit).acceptance_length
    assert expected > 1.3

    flags = f"--llama-cpp={LLAMA_CPP}", f"--drafter={drafter}", f"--data={data}", "--float32"
    capsys.readouterr()
    assert llama_server.main([*flags, f"--max-new-tokens={NEW_TOKENS}"]) == 0
    ours, theirs, equal = capsys.readouterr().out.splitlines()
    assert ours.split()[1] == theirs.split()[1] == f"{expected:.3f}"
    assert equal.endswith("12 of 12")
