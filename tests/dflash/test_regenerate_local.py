"""`regenerate` with the target in this process, and what `train` makes of the result."""

import collections
import functools
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from dflash_reference import InputError, regenerate
from dflash_reference._commands.cli import run
from dflash_reference._data.sources import Source
from dflash_reference._decoding.generation import Completion, complete
from dflash_reference._decoding.sampler import Sampler
from dflash_reference._regenerate import local
from dflash_reference._target import placement
from dflash_reference._target.info import TargetInfo
from dflash_reference._target.model import Target
from dflash_reference._target.placement import Placement

from .chat_server import contents, read_rows
from .runs import Stop
from .test_supervision import THINKING, conversation, marked
from .tiny import CHAT_TEMPLATE, write_rows

PROMPTS = [[5], [1, 2, 3, 9], list(range(20, 45))]


def load(folder):
    return Target.load(TargetInfo(folder), Placement(torch.device("cpu"), torch.float32))


def plain_greedy(target, prompt, count):
    """With no batch, padding, cache or `generate`."""
    ids = list(prompt)
    with torch.no_grad():
        for _ in range(count):
            token = int(target.model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax())
            if token in target.stop_tokens:
                return Completion(ids[len(prompt) :], token)
            ids.append(token)
    return Completion(ids[len(prompt) :], None)


@pytest.fixture
def rewrite(target_folder, tmp_path):
    def rewrite(prompts, name="out", kind="llama", **changes):
        rows = [{"prompt": each} if isinstance(each, str) else each for each in prompts]
        settings = {"target": target_folder(kind), "max_new_tokens": 5, "device": "cpu", **changes}
        data = write_rows(tmp_path / "in.jsonl", rows)
        return regenerate(data=data, out=tmp_path / f"{name}.jsonl", **settings)

    return rewrite


@pytest.fixture
def batches(monkeypatch):
    """Each batch's prompts. The answer to each is the length of its prompt, and is not cut."""
    seen = []

    def answer(target, prompts, *_):
        tokenizer = target.info.tokenizer
        seen.append(list(map(tokenizer.decode, prompts)))
        stop = tokenizer.eos_token_id
        return [Completion(tokenizer.encode(str(len(ids))), stop) for ids in prompts]

    monkeypatch.setattr(local, "complete", answer)
    return seen


@pytest.mark.parametrize(
    "kind", ["llama", "qwen3_5", "qwen3_5_nested", "mistral_sliding", "gpt2", "mamba"]
)
def test_a_batch_equals_plain_greedy_whatever_the_generation_config(target_folder, kind):
    target = load(target_folder(kind))
    free = [plain_greedy(target, prompt, 4) for prompt in PROMPTS[:2]]
    own = target.model.generation_config
    own.eos_token_id = free[1].ids[-1]  # so that one row ends before the others
    own.repetition_penalty, own.no_repeat_ngram_size, own.num_beams = 5.0, 1, 2
    own.suppress_tokens, own.min_new_tokens = free[0].ids[:1], 6
    expected = [plain_greedy(target, prompt, 6) for prompt in PROMPTS]
    assert complete(target, PROMPTS, 6) == expected
    assert {each.stop is None for each in expected} == {True, False}
    assert target.model.generation_config is own


@pytest.mark.parametrize(
    ("settings", "weights"),
    [((0.5,), [1, 4, 9, 16]), ((1.0, 0.65), [0, 0, 3, 4]), ((1.0, 1.0, 3), [0, 2, 3, 4])],
)
def test_samples_follow_the_distribution(settings, weights):
    scores = torch.tensor([1.0, 2, 3, 4]).log().expand(4000, 4)
    tokens = Sampler(*settings).sample_at(scores, [step / 4000 for step in range(4000)]).tolist()
    counts = collections.Counter(tokens)
    assert counts.keys() == {token for token, weight in enumerate(weights) if weight}
    shares = [weight / sum(weights) for weight in weights]
    assert [counts[token] / 4000 for token in range(4)] == pytest.approx(shares, abs=0.025)


def test_samples_depend_on_the_seed_and_not_on_batches_or_interruptions(rewrite):
    def stop(*_):
        raise Stop

    sample = functools.partial(rewrite, ["same", "same", "a longer one"], temperature=1.0)
    whole = contents(sample("whole").out)
    with pytest.raises(Stop):
        sample("resumed", batch_size=1, on_row=stop)
    resumed = sample("resumed", batch_size=1)
    assert (contents(resumed.out), resumed.new_rows) == (whole, 2)
    assert whole[0] != whole[1]
    assert contents(sample("other", seed=1).out) != whole


def test_similar_lengths_share_a_batch_and_later_turns_follow_new_answers(rewrite, batches):
    chat = {"prompt": "and", "history": [["hi", "old"]]}
    result = rewrite(["x" * 40, "y", "x" * 41, chat], batch_size=2)
    assert [list(map(len, batch)) for batch in batches[:2]] == [[65, 64], [26, 25]]
    assert batches[2] == ["<start>u\nhi<end>\n<start>a\n10<end>\n<start>u\nand<end>\n<start>a\n"]
    assert [row[1::2] for row in contents(result.out)] == [["48"], ["9"], ["49"], ["10", "25"]]


def test_batches_shrink_when_memory_runs_out(rewrite, batches, monkeypatch):
    answer = local.complete

    def run_out(target, prompts, *rest):
        if sum(map(len, prompts)) > 20:
            raise torch.OutOfMemoryError
        return answer(target, prompts, *rest)

    monkeypatch.setattr(local, "complete", run_out)
    result = rewrite(["a", "x" * 50, "b", "c", "d"])
    assert [row[0] for row in contents(result.out)] == ["a", "b", "c", "d"]
    assert (result.remaining, list(map(len, batches))) == (1, [2, 2])


def test_the_targets_positions_limit_each_answer(rewrite, monkeypatch):
    # This target would answer with blank lines, so the real decoding only shows that all fits.
    monkeypatch.setattr(
        local,
        "complete",
        lambda *args: [Completion([70] * len(ids), stop) for ids, stop in complete(*args)],
    )
    result = rewrite(["x" * 86, "short", "x" * 88], kind="gpt2")
    assert [row["row"] for row in read_rows(result.out)] == [1, 2]
    assert [len(answer) for _, answer in contents(result.out)] == [2, 5]
    assert (result.refused, result.new_tokens) == (1, 2 + 5)
    assert "fills the target's 96 positions" in str(result)


def test_other_weights_under_the_same_name_are_refused(rewrite, target_folder, tmp_path):
    folder = shutil.copytree(target_folder(), tmp_path / "target")
    rewrite(["a", "b"], target=folder, limit=1)
    weights = {name: 2 * each for name, each in load_file(folder / "model.safetensors").items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match="the target's weights changed"):
        rewrite(["a", "b"], target=folder)


def test_another_devices_default_dtype_is_named_and_can_be_overruled(rewrite, monkeypatch, caplog):
    prompts = list("abcd")
    with monkeypatch.context() as patch:
        patch.setattr(placement, "resolve_dtype", lambda *_: torch.bfloat16)  # as on a GPU
        rewrite(prompts, limit=1)
        rewrite(prompts, limit=2)
    assert rewrite(prompts, limit=3, dtype="bfloat16").new_rows == 1
    with pytest.raises(InputError, match="--dtype changed"):
        rewrite(prompts, dtype="float32")
    assert "began in" not in caplog.text
    assert rewrite(prompts).new_rows == 1
    assert "began in bfloat16, and goes on in float32" in caplog.text
    assert "give --dtype bfloat16" in caplog.text


def test_a_journal_without_the_default_dtype_resumes(rewrite, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(local, "_note_default", lambda *_: None)
        rewrite(["a", "b"], limit=1)
    assert rewrite(["a", "b"]).new_rows == 1
    assert "began in" not in caplog.text


def test_the_outputs_row_numbers_are_not_reported_as_unused(rewrite, batches):
    rows = Source(rewrite(["one", {"text": "plain"}]).out).read(need_answers=True)
    assert [list(each.unused_columns) for each in rows] == [[], []]


def test_train_reads_the_output(rewrite, batches, target_folder, capsys):
    out = rewrite(["one", "two", {"text": "plain"}]).out
    assert run(["data", "--target", str(target_folder()), "--data", str(out), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["rows_used"], report["supervised_tokens"]) == (3, 2 * 3 + 4)


@pytest.mark.parametrize(
    ("template", "message", "learned"),
    [
        (CHAT_TEMPLATE, {"content": "half of e"}, "half of e"),
        (CHAT_TEMPLATE.replace("<end>", " END"), {"content": "half"}, "half"),
        (None, {"content": "half"}, "half"),
        (THINKING, {"content": "hm, so"}, "hm, so"),
        (THINKING, {"content": "", "reasoning_content": "hm, so"}, "hm, so"),
        (THINKING, {"content": "hm\n</think>\n\nhalf"}, "hm\n</think>\n\nhalf"),
        (THINKING, {"content": "half", "reasoning": "hm"}, "hm\n</think>\n\nhalf"),
    ],
)
def test_a_cut_answer_teaches_no_ending(template, message, learned):
    row = conversation(["u hi", {"role": "assistant", "finish_reason": "length", **message}])
    ((_, supervised),) = marked(row, template)
    assert supervised == learned


def test_the_lowest_temperature_is_greedy():
    scores = torch.tensor([[1.0, 3.0, 2.0]])
    assert Sampler(1e-320).sample_at(scores, [0.9]) == 1
