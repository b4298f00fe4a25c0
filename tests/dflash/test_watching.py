"""What a run leaves for its owner to look at."""

import dataclasses
import importlib.util
import shutil

import pytest

from dflash_reference import InputError, TrainConfig, evaluate, generate, train
from dflash_reference._commands import cli
from dflash_reference._settings.config_file import read_config_file, write_config_file
from dflash_reference._settings.fields import choices_of

from .runs import assert_same_result, resume, train_until
from .test_report import Page
from .tiny import counting_rows, read_metrics, write_rows


def test_validation_measures_what_eval_does(configure, data):
    validation = {"validate_every": 25, "validation_prompts": 3, "validation_tokens": 16}
    drafter = train(configure(steps=0))
    answers = [
        {**row, "answer": "".join(generate(drafter, row["question"], max_new_tokens=16))}
        for row in counting_rows(3)
    ]
    own = write_rows(data.with_name("own.jsonl"), answers)
    config = configure(data=own, steps=60, learning_rate=0.01, labels="target", report=True)
    drafter = train(dataclasses.replace(config, validation_data=own, **validation))
    lengths = {row["step"]: row["acceptance_length"] for row in read_metrics(config.out)}
    assert [step for step in lengths if lengths[step]] == [25, 50, 60]
    again = config.out / "eval.html"
    evaluation = evaluate(drafter, own, max_new_tokens=16, device="cpu", report=again)
    assert lengths[60] == evaluation.acceptance_length
    assert 1 < lengths[60] < 3.5

    page, evaluated = Page(config.out / "report.html"), Page(again)
    assert page.figures["Acceptance length"] == f"{lengths[60]:.2f}"
    assert (page.figures, page.pieces) == (evaluated.figures, evaluated.pieces)
    assert "flatter" not in page.source


def test_validating_does_not_change_what_is_learned(configure, tmp_path):
    (folder := tmp_path / "splits").mkdir()
    write_rows(folder / "train.jsonl", counting_rows())
    write_rows(folder / "test.jsonl", [{"question": "Held out"}])
    train(plain := configure())
    validation = {"validation_split": "test", "validate_every": 2, "validation_tokens": 4}
    train(validated := configure(data=folder, **validation))
    assert_same_result(validated, plain)


def test_tensorboard_shows_each_step_once_after_a_resume(configure, data):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    validation = {"validation_data": data, "validation_prompts": 1, "validation_tokens": 4}
    config = train_until(configure(save_every=2, **validation), 3)
    shutil.rmtree(max(config.out.glob("checkpoints/*")))
    assert resume(config) == [3, 4, 5, 6]
    events = EventAccumulator(str(config.out / "tensorboard")).Reload()
    assert [(each.step, each.value) for each in events.Scalars("train/loss")] == [
        (row["step"], pytest.approx(row["loss"])) for row in read_metrics(config.out)
    ]
    assert [each.step for each in events.Scalars("validation/acceptance_length")] == [6]


def test_a_missing_tensorboard_is_named(configure, monkeypatch, caplog):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: name != "tensorboard" and find(name, *rest)
    )
    with pytest.raises(InputError, match="pip install tensorboard"):
        train(configure(tensorboard=True))
    train(configure(steps=1))
    assert "No TensorBoard logs" in caplog.text


def test_the_resolved_config_repeats_and_resumes_the_run(configure, monkeypatch, tmp_path):
    defaults = dict.fromkeys(["steps", "layers", "anchors", "block_size", "learning_rate"])
    with monkeypatch.context() as patch:
        patch.chdir(tmp_path)
        first = train_until(configure(data="data.jsonl", **defaults), 1)
    kept, second = first.out / "resolved-config.toml", configure()
    assert read_config_file(kept).items() >= {"epochs": 1, "layers": 1, "anchors": 32}.items()
    assert cli.run(["train", "--config", str(kept), "--out", str(second.out)]) == 0
    assert cli.run(["train", "--resume", "--out", str(first.out)]) == 0
    assert_same_result(first, second)


def test_every_setting_survives_a_config_file(tmp_path):
    by_kind = {"int": 7, "float": 0.5, "bool": True, "Sequence[int]": [1], "Sequence[str]": ["cpu"]}
    by_kind["Sequence[float]"] = [0.5]
    for field in dataclasses.fields(TrainConfig):
        kinds = [value for kind, value in by_kind.items() if kind in str(field.type)]
        value = (choices_of(field) or kinds or ['a "\\ é\n\x7f😀'])[-1]
        value = "x" if field.name in ("data", "validation_data") else value
        settings = {"target": "t", "data": "d", "out": "o", "validation_split": "s"}
        config = TrainConfig(**{**settings, field.name: value})
        write_config_file(tmp_path / "run.toml", config)
        asked_each_time = dict.fromkeys(["resume", "accept_changes", "trust_remote_code"], False)
        asked_each_time["dry_run"] = False
        assert TrainConfig(**read_config_file(tmp_path / "run.toml")) == dataclasses.replace(
            config, **asked_each_time
        )
