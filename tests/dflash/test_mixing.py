"""Several datasets in one run, and validation prompts that are among them."""

import json
import logging

import pytest

from dflash_reference import InputError, train
from dflash_reference._commands.cli import run
from dflash_reference._commands.train import dry_run

from .runs import assert_same_result, plan_for, resume, train_until
from .tiny import counting_rows, read_metrics, write_rows


@pytest.fixture
def both(tmp_path):
    """Samples of 21 tokens, and of 31 after one that is skipped."""
    short = [{"question": str(number), "answer": "s" * 11} for number in range(2)]
    long = [{"question": str(number), "answer": "l" * 21} for number in range(6)]
    long.insert(0, {"question": "?" * 60, "answer": "skipped"})
    return [write_rows(tmp_path / "a.jsonl", short), write_rows(tmp_path / "b.jsonl", long)]


def test_weights_give_each_dataset_its_share(configure, both, caplog):
    caplog.set_level(logging.INFO, "dflash_reference")
    for _ in ("miss", "hit"):
        caplog.clear()
        train(
            config := configure(data=both, data_weights=[3, 1], max_length=50, steps=None, epochs=2)
        )
        assert [row["tokens"] for row in read_metrics(config.out)] == [3 * 21 + 31] * 4
        assert [line for line in caplog.messages if "of the run" in line] == [
            f"  {both[0]}: 2 rows read, 2 used; 2 samples of 42 tokens, 24 supervised; "
            "75.0% of the run, in which it is seen 6 times",
            f"  {both[1]}: 7 rows read, 6 used; 6 samples of 186 tokens, 132 supervised; "
            "25.0% of the run, in which it is seen 0.667 times",
        ]
    assert dry_run(config).tokens == 4 * (3 * 21 + 31)


def test_without_weights_datasets_are_as_one_file(configure, tmp_path):
    rows = counting_rows()
    parts = [write_rows(tmp_path / "a.jsonl", rows[:5]), write_rows(tmp_path / "b.jsonl", rows[5:])]
    for config in (configs := [configure(), configure(data=parts)]):
        train(config)
    assert_same_result(*configs)


def test_the_data_command_counts_each_dataset(target_folder, both, tmp_path, capsys):
    one = write_rows(tmp_path / "one.jsonl", counting_rows(1))
    command = ["data", "--target", str(target_folder()), "--max-length", "50", "--data"]
    assert run([*command, *map(str, [*both, one, one]), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)["datasets"]
    assert [(d["rows_read"], d["samples"]) for d in found] == [(2, 2), (7, 6), (1, 1), (1, 1)]
    for flags, share, times in [([], "25.0%", 1), (["--data-weights", "1.5,0.5"], "75.0%", 3)]:
        assert run([*command, *map(str, both), *flags]) == 0
        assert f"{share} of an epoch, in which it is seen {times} times" in capsys.readouterr().out


def test_a_resumed_mix_is_the_same_mix(configure, tmp_path):
    def split_at(row):
        parts = {"a.jsonl": counting_rows()[:row], "b.jsonl": counting_rows()[row:]}
        return [write_rows(tmp_path / f"{row}{name}", rows) for name, rows in parts.items()]

    train(whole := configure(data=split_at(3), data_weights=(3, 1)))
    config = train_until(configure(data=split_at(3), data_weights=(3, 1)), 2)
    with pytest.raises(InputError, match=r"--data-weights changed from \[3, 1\] to \[1, 1\]"):
        resume(config, data_weights=(1, 1))
    with pytest.raises(InputError, match=r"the data changed .* mixed from \[4, 8\]"):
        resume(config, data=split_at(4))
    assert run(["train", "--resume", "--out", str(config.out)]) == 0
    assert_same_result(whole, config)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data_weights": [1]}, "has 1 weight.s., and --data 2"),
        ({"data_weights": [1, 0]}, "above 0"),
        ({"data_weights": [1, float("nan")]}, "finite"),
        ({"data_weights": [1, 1], "hidden_states": "folder"}, "names files"),
    ],
)
def test_bad_weights_are_refused(configure, both, settings, message):
    with pytest.raises(InputError, match=message):
        configure(data=both, **settings)


def test_a_dataset_without_samples_cannot_have_a_share(configure, both):
    with pytest.raises(InputError, match=r"a\.jsonl gives no sample"):
        plan_for(configure(data=both, data_weights=[1, 1], validation_data=both[0]))


def test_validation_prompts_that_were_trained_on_are_named(configure, data, tmp_path, caplog):
    def chat(*texts):
        roles = ["user", "assistant"] * len(texts)
        return {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]}

    skipped = {"question": "Skipped", "answer": ""}
    rows = [skipped, chat("Hi", "Hello", "Bye", "See you"), {"text": "Some plain text"}]
    more = write_rows(tmp_path / "more.jsonl", rows)
    asked = [chat("New"), chat("count  7", "Other"), chat("Hi", "Yes?", "Bye"), chat("Bye")]
    asked += [rows[2], {"text": "Other text"}, chat("Skipped")]
    held_out = write_rows(tmp_path / "held_out.jsonl", asked)
    for _ in ("miss", "hit"):
        caplog.clear()
        train(configure(data=[data, more], validation_data=held_out, skip_malformed=True, steps=0))
        assert [line for line in caplog.messages if line.startswith("Validation")] == [
            "Validation: 3 of 7 prompts are in the training data, which flatters the drafter:",
            f"Validation:   {held_out}, line 2 is {data}, line 8",
            f"Validation:   {held_out}, line 3 is {more}, line 2",
            f"Validation:   {held_out}, line 5 is {more}, line 3",
        ]
