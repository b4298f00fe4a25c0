"""Checkpoints as drafters, the best drafter, and what the model card says of them."""

import dataclasses
import json
import os
import shutil
import tomllib

import pytest
import torch
from safetensors.torch import load_file

from dflash_reference import InputError, TrainConfig, evaluate, export, generate, train
from dflash_reference._formats.loading import load_drafter, load_with_history
from dflash_reference._training.validation import Validator

from .runs import resume, train_until
from .test_export import read_card
from .test_formats import VERSION_1
from .tiny import read_metrics, write_rows

VALIDATION = {"validate_every": 1, "validation_prompts": 2, "validation_tokens": 6}


def weights_of(drafter):
    return load_drafter(drafter).drafter.state_dict()


def assert_same_weights(first, second):
    torch.testing.assert_close(weights_of(first), weights_of(second), atol=0, rtol=0)


def step_of(drafter):
    return load_with_history(drafter)[1].step


def test_a_checkpoint_exports_what_its_run_did(configure, tmp_path):
    drafter = train(config := configure(steps=2, dtype="bfloat16", taps=[2, 0], thinking=False))
    moved = shutil.move(config.out / "checkpoints" / "step-00000002", tmp_path / "moved")
    out = export(moved, tmp_path / "out")
    for name in ("config.json", "model.safetensors", "README.md"):
        assert (out / name).read_bytes() == (drafter / name).read_bytes()


def test_a_runs_folder_stands_for_its_latest_weights(configure, data, tmp_path, caplog):
    drafter = train(config := configure(steps=1, save_every=1))
    train_until(dataclasses.replace(config, steps=9, resume=True), 3)
    second, third = (config.out / "checkpoints" / f"step-{step:08}" for step in (2, 3))
    assert list(map(step_of, (drafter, second, third.parent, config.out))) == [1, 2, 3, 3]
    assert_same_weights(train(configure(init=config.out, steps=0)), third)
    page = tmp_path / "page.html"
    assert evaluate(config.out, data, limit=1, max_new_tokens=4, report=page).identical == 1
    assert "Last loss" in page.read_text()

    (third / "state.safetensors").write_bytes(b"torn")
    with pytest.raises(InputError, match="step-00000003 is damaged"):
        load_drafter(third)
    assert step_of(config.out) == 2
    assert "passed over" in caplog.text
    shutil.rmtree(third.parent)
    assert step_of(config.out) == 1
    shutil.rmtree(drafter)
    with pytest.raises(InputError, match="no whole checkpoint yet"):
        load_drafter(config.out)


def test_a_version_1_checkpoint_is_a_drafter(configure, target_folder, tmp_path):
    checkpoint = VERSION_1 / "checkpoints" / "step-00000002"
    state = load_file(checkpoint / "state.safetensors")
    warm = train(configure(init=checkpoint, layers=1, sliding_window=None, steps=0))
    for name, weight in weights_of(warm).items():
        assert torch.equal(weight, state[f"weight/{name}"])
    with pytest.raises(InputError, match="give --target"):
        generate(checkpoint, "Hi")
    assert "step 2 " in read_card(export(checkpoint, tmp_path / "a", target=target_folder()))[2]

    shutil.copytree(checkpoint.parent, tmp_path / "run" / "checkpoints")
    (tmp_path / "run" / "resolved-config.toml").write_text(f"target = '{target_folder()}'")
    assert evaluate(tmp_path / "run", tmp_path / "data.jsonl", limit=1, max_new_tokens=4).identical


@pytest.fixture
def scripted(configure, data, monkeypatch):
    """A run whose weights score 1.1, 1.4, 1.2, 1.3 and 1.5 in turn, whenever they are measured."""
    lengths, unused, decode = {}, iter([1.1, 1.4, 1.2, 1.3, 1.5]), Validator._decode

    def scored(self, drafter, about):
        key = drafter.norm.weight.detach().numpy().tobytes()
        length = lengths[key] = lengths.get(key) or next(unused)
        decoded = decode(self, drafter, about)
        return type("Scored", (type(decoded),), {"acceptance_length": length})(**vars(decoded))

    monkeypatch.setattr(Validator, "_decode", scored)
    return configure(steps=5, save_every=1, keep_checkpoints=9, validation_data=data, **VALIDATION)


def test_the_best_drafter_outlasts_stops_and_kills(scripted):
    config, best = train_until(scripted, 2), scripted.out / "best"
    checkpoints, again = config.out / "checkpoints", dataclasses.replace(config, resume=True)
    assert_same_weights(best, checkpoints / "step-00000002")
    shutil.rmtree(checkpoints / "step-00000002")  # killed before it was written
    train_until(again, 3)
    assert step_of(best) == 2
    best.rename(config.out / "best.partial")  # killed between the two renames
    train_until(again, 4)
    assert_same_weights(best, checkpoints / "step-00000002")
    assert "1.40" in read_card(best)[1][1]
    resume(config)
    assert_same_weights(best, config.out / "drafter")


def test_a_best_drafter_that_could_not_be_written_is_written_on_resuming(scripted):
    train_until(scripted, 1)
    (obstacle := scripted.out / "best.partial").touch()
    with pytest.raises(OSError, match="cannot write the drafter"):
        resume(scripted)
    assert step_of(scripted.out / "best") == 1
    obstacle.unlink()
    train_until(dataclasses.replace(scripted, resume=True), 3)
    assert step_of(scripted.out / "best") == 2


def test_validation_reaches_the_card_and_new_prompts_remeasure_the_best(configure, data, caplog):
    caplog.set_level("INFO", "dflash_reference")
    rows = [{"question": "Count 0"}, {"question": "Other"}]
    asked, other = (write_rows(data.with_name(f"{n}.jsonl"), rows[n:]) for n in (0, 1))
    options = {"limit": 2, "max_new_tokens": 16, "baseline": False}
    validation = {"validation_data": asked, "validate_every": 8, "validation_tokens": 16}
    config = configure(steps=24, taps=[2, 0], learning_rate=0.02, labels="target", **validation)
    drafter, best = train(config), config.out / "best"
    result = evaluate(best, asked, compare=drafter, **options)
    lengths = [row["acceptance_length"] or 0 for row in read_metrics(config.out)]
    assert result.acceptance_length == max(lengths) > 1
    for folder, each in ((best, result), (drafter, *result.compared)):
        _, (_, scores, settings, *_), _ = read_card(folder)
        assert scores.startswith(f"{each.acceptance_length:.2f} ± {each.standard_error:.2f} ")
        assert "overlap the training data" in scores
        stated = TrainConfig(target="t", data="d", out="o", **tomllib.loads(settings))
        assert (stated.steps, stated.learning_rate, stated.labels) == (24, 0.02, "target")
        assert str(data.parents[1]) not in (folder / "README.md").read_text()

    resume(config, validation_data=other)
    length = evaluate(best, other, **options).acceptance_length
    assert f"so far has acceptance length {length:.2f}" in caplog.text


def test_export_puts_an_evaluation_in_the_card(configure, data, tmp_path):
    drafter, file = train(configure(steps=0)), tmp_path / "eval.json"
    assert "No measurement" in read_card(drafter)[2]
    (tmp_path / "b").mkdir()
    files = [data, shutil.copy(data, tmp_path / "b")]  # only their paths tell them apart
    result = evaluate(drafter, files, limit_per_group=2, max_new_tokens=3, baseline=False)
    file.write_text(json.dumps(dataclasses.asdict(result)))
    out = export(export(drafter, tmp_path / "a", evaluation=file), tmp_path / "again")
    whole, *groups = read_card(out)[1][1].splitlines()
    assert whole.endswith("all prompts (n = 4; greedy, up to 3 tokens, block size 4, float32)")
    assert ["  data.jsonl (n = 2;" in line for line in groups] == [True, True]
    with pytest.raises(InputError, match="not what eval --json prints"):
        export(drafter, tmp_path / "c", evaluation=data)


def test_a_comparison_gives_each_drafter_its_own_figures(configure, data, tmp_path, caplog):
    first, second, other = (train(configure(steps=0, block_size=size)) for size in (4, 3, 2))
    options, file = {"limit": 1, "max_new_tokens": 2, "baseline": False}, tmp_path / "eval.json"
    result = evaluate(first, data, compare=os.path.relpath(second), **options)
    file.write_text(json.dumps(dataclasses.asdict(result)))
    for drafter, size in ((first, 4), (second, 3)):
        out = export(drafter, tmp_path / f"out-{size}", evaluation=file)
        assert f"block size {size}," in read_card(out)[1][1]
    with pytest.raises(InputError, match=r"compares .* give one of those as --drafter"):
        export(other, tmp_path / "out", evaluation=file)

    file.write_text(json.dumps(dataclasses.asdict(result.compared[0])))
    assert "figures of" not in caplog.text
    export(other, tmp_path / "out", evaluation=file)  # it may have been moved since
    assert f"figures of {os.path.relpath(second)}," in caplog.text


def test_the_card_names_no_folder_of_the_evaluated_files(configure, data, tmp_path):
    drafter, file = train(configure(steps=0)), tmp_path / "eval.json"
    result = dataclasses.asdict(evaluate(drafter, data, limit=1, max_new_tokens=2, baseline=False))
    shown = {
        "private/test.jsonl.gz": "test.jsonl.gz",
        "../private/saved, split test": "saved, split test",
        "openai/gsm8k, split test": "openai/gsm8k, split test",
        "Physics/Chemistry": "Physics/Chemistry",
    }
    file.write_text(json.dumps(result | {"groups": dict.fromkeys(shown, result)}))
    scores = load_with_history(export(drafter, tmp_path / "out", evaluation=file))[1].scores
    assert [score.data for score in scores[1:]] == list(shown.values())
