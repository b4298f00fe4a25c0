import json

import pytest
import torch
import torch._inductor.config

from dflash_reference import InputError, train
from dflash_reference._commands import demo_stages
from dflash_reference._commands.cli import run
from dflash_reference._commands.train import config_from
from dflash_reference._target.model import Target
from tests.harness import run_python

from .tiny import read_metrics


def command(*arguments, **options):
    return run_python("-m", "dflash_reference", *arguments, **options)


def test_train_generate_and_eval_as_a_user_runs_them(target_folder, data, tmp_path):
    target, out = target_folder("qwen3"), tmp_path / "out"
    trained = command(
        *["train", "--target", target.name, "--data", data, "--out", out, "--epochs", 2],
        *["--seed", 3, "--target-devices", "cpu,cpu", "--drafter-devices", "CPU, cpu"],
        cwd=target.parent,
    )
    assert trained.returncode == 0, trained.stderr
    assert all(word in trained.stderr for word in ("step 6/6", "loss", "tokens/s", "queue", "left"))
    assert [row["step"] for row in read_metrics(out)] == [1, 2, 3, 4, 5, 6]

    # From another folder: the drafter remembers where its target is.
    generated = command("generate", "--drafter", out / "drafter", "--max-new-tokens", 9, "Count 1")
    assert generated.returncode == 0, generated.stderr
    assert generated.stdout.strip()

    evaluated = command(
        "eval", "--drafter", out / "drafter", "--data", data, "--limit", 1, "--json"
    )
    report = json.loads(evaluated.stdout)
    assert report["identical"] == 1.0
    assert 1 <= report["acceptance_length"] <= 4
    assert report["speedup"] > 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--steps many", "invalid int value"),
        ("--steps -1", "--steps must be at least 0"),
        ("--steps 1 --epochs 1", "not both"),
        ("--step 1", "unrecognized arguments"),
        ("--learning-rate nan", "finite"),
        ("--labels soft", "invalid choice"),
        ("--data nowhere.jsonl", "cannot read nowhere.jsonl"),
        ("--data ~nobody-at-all/x", "cannot read"),
        pytest.param("--out " + "x" * 300, "cannot write", id="long-out"),
        ("--data nowhere/*.csv", "no file matches"),
        ("--target ./nowhere", "does not exist"),
        ("--target .", "cannot load the target"),
        ("--out data.jsonl", "cannot write to --out"),
        ("--drafter-devices gpu0", "unknown device 'gpu0'"),
        ("--drafter-devices cpu,", "unknown device ''"),
        ("--target-devices cuda:99", "cuda:99 is not available"),
        ("--drafter-devices cpu,cpu --batch-size 1", "threads idle"),
        ("--taps 0,3", "--taps must be from 0 to 2"),
        ("--taps 1,1", "twice"),
        ("--mask-token-id 264", "below the target's vocabulary"),
        ("--max-length 4", "nothing to learn"),
        ("--queue-gib 1e-9", "below the longest sample"),
        ("--layers 2 --sliding-window 3", "at least the block size"),
    ],
)
def test_bad_input_gets_one_line_before_the_model_loads(
    target_folder, data, tmp_path, monkeypatch, capsys, arguments, cause
):
    good = ["train", "--target", str(target_folder()), "--data", str(data), "--out", "out"]
    capsys.readouterr()
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(Target, "load")
    assert run([*good, *arguments.split()]) == 2
    output = capsys.readouterr()
    (line,) = output.err.splitlines()
    assert cause in line
    assert not output.out
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "COMMAND"),
        (["generate", "--drafter", "nowhere", "Hi"], "not a drafter folder"),
        (["generate", "--drafter", "nowhere", " "], "the prompt is empty"),
        (["eval", "--drafter", "x", "--data", "x", "--limit", "0"], "--limit must be at least 1"),
        (["eval", "--drafter", "x", "--data", "x", "--report", "x.jsonl"], "ends in .html"),
        (["eval", "--drafter", "x", "--data", "x", "--report", "no/x.html"], "no folder to write"),
        (["export", "--drafter", "x", "--out", "."], "already exists"),
        (["demo", "--data", "nowhere.jsonl"], "cannot read"),
    ],
)
def test_bad_input_to_the_other_commands(capsys, arguments, cause):
    assert run(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_export_and_a_sampled_eval_from_the_command_line(configure, data, tmp_path, capsys):
    drafter, page = str(train(configure(steps=1, sliding_window=0))), tmp_path / "page.html"
    out = tmp_path / "assistant"
    assert run(["export", "--drafter", drafter, "--out", str(out), "--format", "transformers"]) == 0
    assert "speculation_type" in (out / "README.md").read_text()
    flags = f"--limit 1 --max-new-tokens 6 --temperature 0.7 --top-k 9 --report {page}".split()
    assert run(["eval", "--drafter", drafter, "--data", str(data), *flags]) == 0
    assert "identical " not in capsys.readouterr().out
    assert "temperature 0.7, top-k 9" in page.read_text()


def test_a_report_that_cannot_be_written_loses_no_figures(configure, data, tmp_path, capsys):
    drafter, page = train(configure(steps=0)), tmp_path / f"{'x' * 300}.html"
    flags = f"--drafter {drafter} --data {data} --limit 1 --max-new-tokens 3 --report {page}"
    assert run(["eval", *flags.split()]) == 1
    assert "acceptance_length=" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("stored", "flags", "expected"),
    [
        (
            'position_weights = "decay"\nloss_decay = 2',
            {"position_weights": "dpace"},
            ("dpace", None),
        ),
        ('position_weights = "dpace"', {"loss_decay": 3}, ("decay", 3)),
        ("loss_decay = 2", {"position_weights": "decay"}, ("decay", 2)),
    ],
)
def test_a_flag_switches_a_files_position_weights(tmp_path, stored, flags, expected):
    (tmp_path / "run.toml").write_text(stored)
    config = config_from(tmp_path / "run.toml", {"target": "t", "data": "d", "out": "o", **flags})
    assert (config.position_weights, config.loss_decay) == expected


def test_a_missing_cpp_compiler_is_named(configure):
    with (
        torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}),
        pytest.raises(InputError, match="CXX"),
    ):
        train(configure(compile=True))


def test_a_missing_extra_is_named(data, tmp_path):
    hide = "import sys; sys.modules['rich'] = None; import dflash_reference.__main__ as m; m.main()"
    result = run_python("-c", hide, "train", "--target", "x", "--data", data, "--out", tmp_path)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)
    assert "[train]" in result.stderr


def test_the_demo_runs_on_its_own_prompts_in_a_new_folder(
    target_folder, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(demo_stages, "resolve_device", lambda _name: torch.device("cpu"))
    monkeypatch.setattr(demo_stages, "cpu_has_fast_bfloat16", lambda: False)
    monkeypatch.setattr(demo_stages, "_PROMPTS", {"cpu": 4})
    monkeypatch.setitem(demo_stages.CPU_RECIPE, "epochs", 2)
    monkeypatch.setitem(demo_stages.CPU_RECIPE, "batch_size", 2)
    (tmp_path / "runs" / "demo").mkdir(parents=True)
    assert run(["demo", "--target", str(target_folder("qwen3"))]) == 0
    assert "identical          1.00" in capsys.readouterr().out

    out = tmp_path / "runs" / "demo-2"
    trained, held_out = (
        {
            json.loads(line)["messages"][0]["content"]
            for line in (out / name).read_text().splitlines()
        }
        for name in ("answers.jsonl", "held_out.jsonl")
    )
    assert held_out
    assert trained.isdisjoint(held_out)
    assert len(read_metrics(out)) == len(trained)
