"""The demo's shortcuts give what the long way gives. `test_cli.py` runs the whole of it."""

import dataclasses
import datetime
import functools
import logging

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from dflash_reference import InputError, train
from dflash_reference._commands import demo_stages
from dflash_reference._commands.train import train_on
from dflash_reference._data.chat import CUT_OFF
from dflash_reference._data.rows import Conversation
from dflash_reference._data.sources import Source
from dflash_reference._decoding import continuous_batcher
from dflash_reference._decoding.answering import AnswerWithStates, write_answers
from dflash_reference._decoding.generation import complete
from dflash_reference._settings.fields import flag
from dflash_reference._target.info import TargetInfo
from dflash_reference._target.model import HiddenStates, Target
from dflash_reference._target.placement import Placement
from dflash_reference._target.taps import TapReader
from dflash_reference._training.sources import live_sources

from ..harness import ROOT
from .drafters import read_config
from .runs import after_each_call, assert_same_result
from .tiny import read_metrics, write_rows

TAPS = [0, 2]


def load(folder, device="cpu"):
    return Target.load(TargetInfo(folder), Placement(torch.device(device), torch.float32))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", ["llama", "qwen3", "mistral_sliding"])
def test_answers_and_their_states_are_those_of_single_prompts(
    target_folder, monkeypatch, kind, device
):
    monkeypatch.setitem(continuous_batcher._MAX_ROWS, torch.device(device).type, 3)
    target = load(target_folder(kind), device)
    prompts = [[7, 8, 9, *range(20 * count, 21 * count)] for count in (9, 0, 4, 1, 6)]
    stop = complete(target, prompts[:1], 6)[0].ids[3]
    monkeypatch.setattr(Target, "stop_tokens", {stop})

    written = write_answers(target, prompts, [6] * len(prompts), TAPS)
    assert {answer.is_cut for answer in written} == {False, True}
    for prompt, answer in zip(prompts, written, strict=True):
        ((ids, last),) = complete(target, [prompt], 6)
        assert answer[:3] == (prompt, ids if last is None else [*ids, stop], last is None)
        assert (answer.states is None) == (kind == "mistral_sliding")
        expected = target.hidden_states(torch.tensor(prompt + answer.ids), TAPS)
        for (found,), wanted in zip(answer.states or (), expected, strict=False):
            torch.testing.assert_close(found[:-1], wanted[:-1].cpu(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("labels", ["data", "target"])
def test_known_states_spare_the_target_and_change_nothing(
    configure, target_folder, tmp_path, monkeypatch, labels
):
    target, rows, known = load(target_folder()), [], []
    # A cut answer loses its last space on the way through text, and the third comes back changed.
    for written, read in (("one two", "one two"), ("three ", "three "), ("four", "fore")):
        asked = Conversation.of_prompt(f"Say {written}")
        rows.append(
            {"messages": [*asked.prompt, {"role": "assistant", "content": read, **CUT_OFF}]}
        )
        prompt, ids = target.info.prompt_ids(asked, 0), target.info.tokenizer.encode(written)
        states = target.hidden_states(torch.tensor(prompt + ids), TAPS)
        for matrix in states:
            matrix[-1] = 0
        known.append(
            AnswerWithStates(prompt, ids, True, HiddenStates(*([matrix] for matrix in states)))
        )
    settings = {"data": write_rows(tmp_path / "cut.jsonl", rows), "taps": TAPS, "labels": labels}
    train(plain := configure(steps=2, **settings))

    computed = set()
    after_each_call(monkeypatch, TapReader, "read", lambda _, ids: computed.update(map(len, ids)))
    spared = configure(steps=2, **settings)
    train_on(functools.partial(live_sources, known=known), spared, None)
    assert computed == {len(known[2].prompt) + len("fore")}
    assert_same_result(spared, plain, exactly=False)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_the_gpu_recipe_trains_on_several_answers_for_each_prompt(configure, monkeypatch, device):
    command = " ".join(f"{flag(name)} {value}" for name, value in demo_stages.SAMPLING.items())
    assert command in (ROOT / "recipes" / "smollm2-135m.toml").read_text()

    monkeypatch.setitem(demo_stages.SAMPLING, "max_new_tokens", 6)
    config = configure(
        steps=None, sliding_window=None, target_devices=[device], drafter_devices=[device]
    )
    config.out.mkdir()
    config = dataclasses.replace(config, data=config.out / "answers.jsonl")
    prompts = [Conversation.of_prompt(f"Count to {number}") for number in range(3)]
    drafter = train(demo_stages._answer_on_gpu(config, prompts))
    assert len(config.data.read_text().splitlines()) == 3 * demo_stages.SAMPLING["answers"]
    assert read_config(drafter)["architectures"] == ["DFlash2DraftModel"]
    first, *_, last = read_metrics(config.out)
    assert last["loss"] < first["loss"]


def test_a_target_of_one_layer_answers(target_folder):
    target = load(target_folder("one_layer"))
    (answer,), ((ids, _),) = write_answers(target, [[7, 8]], [4]), complete(target, [[7, 8]], 4)
    assert answer.ids == ids


@pytest.fixture
def demo(target_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(demo_stages, "resolve_device", lambda _name: torch.device("cpu"))
    monkeypatch.setattr(demo_stages, "_ANSWER_TOKENS", 8)
    monkeypatch.setitem(demo_stages._HELD_OUT_TOKENS, "cpu", 8)
    monkeypatch.setitem(demo_stages.CPU_RECIPE, "epochs", 1)
    return lambda data, kind="llama": demo_stages.run_demo(
        Source(data), tmp_path / "demo", str(target_folder(kind)), 0, False
    )


def test_of_a_dated_chat_only_the_targets_own_answer_is_learned(demo, tmp_path, caplog):
    def chat(number):
        turns = zip(["user", "assistant"] * 2, [f"Count {number}", "a", "More", "b"], strict=True)
        day = datetime.date(2024, 1, 1)
        return {"messages": [{"role": role, "content": text, "day": day} for role, text in turns]}

    pq.write_table(pa.Table.from_pylist([*map(chat, range(4))]), data := tmp_path / "chats.parquet")
    with caplog.at_level(logging.INFO, "dflash_reference"):
        demo(data)
    assert "The hidden states of 3 of 3 samples are known" in caplog.messages


@pytest.mark.parametrize(
    ("kind", "reason"),
    [("one_layer", "only one layer"), ("opt_projected", "as wide as"), ("gpt2", "do not fit")],
)
def test_the_demo_refuses_before_the_target_answers(
    demo, data, tmp_path, monkeypatch, kind, reason
):
    monkeypatch.setitem(demo_stages._HELD_OUT_TOKENS, "cpu", 10_000)
    with pytest.raises(InputError, match=reason):
        demo(data, kind)
    assert not (tmp_path / "demo" / "answers.jsonl").exists()
