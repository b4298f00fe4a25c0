import runpy
import sys

import pytest
import torch

from dflash_reference import evaluate, train
from tests.harness import ROOT

from .tiny import TARGETS, counting_rows, make_tokenizer, write_rows

FOLDER = ROOT / "benchmarks" / "recipes"


@pytest.fixture
def run(target_folder, tmp_path, monkeypatch, capsys):
    """Return what the benchmark prints. Its test prompts are in test.jsonl."""
    monkeypatch.syspath_prepend(FOLDER)
    files = ["--train", write_rows(tmp_path / "train.jsonl", counting_rows(33))]
    files += ["--test", write_rows(tmp_path / "test.jsonl", counting_rows(1))]

    def run(*flags):
        flags = [*files, "--target", target_folder(), "--cache", tmp_path, *flags]
        monkeypatch.setattr(sys, "argv", ["recipes", *map(str, flags)])
        runpy.run_path(str(FOLDER), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_every_recipe_of_ours_gets_a_row(run):
    lines = run("--prompts", 1, "--seconds", 0.01, "--seeds", 1).splitlines()
    rows = [line.split(" | ") for line in lines if line.startswith("| Ours")]
    assert len({tuple(row[1:5]) for row in rows}) == 4
    assert all(int(row[-3]) >= 1 and 1 <= float(row[-2]) <= 5 for row in rows)
    assert "SpecForge is left out" in lines[-1]


def test_acceptance_is_counted_as_eval_counts_it(run, configure, tmp_path):
    # Such a target writes few different tokens, so a drafter is soon right at times.
    torch.manual_seed(0)
    folder, model = tmp_path / "target", TARGETS["qwen3"]()
    model.lm_head.weight.data[:97] = model.lm_head.weight.data[103:] = 0
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    settings = {"target": folder, "labels": "target", "layers": 1, "learning_rate": 0.02}
    drafter = train(configure(steps=10, **settings))
    expected = evaluate(drafter, tmp_path / "test.jsonl").acceptance_length
    assert expected > 1
    printed = run("--drafter", drafter, "--target", folder)
    assert float(printed.split()[-1]) == pytest.approx(expected, abs=1e-3)
