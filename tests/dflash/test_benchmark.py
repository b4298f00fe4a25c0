import json

import pytest
import torch

from tests.harness import ROOT, run_python

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU they run at full size")


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # toys gain nothing from more


def rows_of(output):
    cells = [line.strip("| ").split(" | ") for line in output.splitlines() if line.startswith("| ")]
    return {title: others for title, *others in cells}


# One process serves the stages and the table's workers, since imports take most of their time.
STAGES_AND_WORKERS = """
import pathlib, runpy, sys
from unittest import mock

benchmarks, folder = map(pathlib.Path, sys.argv[1:])
sys.argv[1:], sys.path[:0] = [], [str(benchmarks / "trainer"), str(benchmarks / "speed")]
runpy.run_path(str(benchmarks / "trainer"), run_name="__main__")

import rows, steps, threads

table = rows.Table(folder / "figures.json")
table.rows += [rows.INTERPRETER, rows.THREADS]
link = mock.MagicMock(record=table.record)
steps.measure_ours(link, "reference")
threads.measure_interpreter(link, folder)
threads.measure_small_models(link, folder)
"""


def test_the_stages_run_and_the_steps_agree(tmp_path):
    result = run_python("-c", STAGES_AND_WORKERS, ROOT / "benchmarks", tmp_path, timeout=300)
    assert result.returncode == 0, result.stderr
    step = rows_of(result.stdout.partition("\nOptimizer")[0])["Ours"]
    assert float(step[-1]) < 0.05  # the gradient's distance from the plain step's
    for row in ("Thin target on the CPU", "Share of one interpreter", "Two target and three"):
        assert f"| {row}" in result.stdout


def test_the_table_keeps_its_other_rows_when_a_job_fails(target_folder, data, tmp_path):
    inputs = "--target", target_folder(), "--train", data, "--test", data
    logs, parts = tmp_path / "logs", ("--only", "regenerate", "train", "--also=--wrong")
    result = run_python(ROOT / "benchmarks" / "speed", *inputs, *parts, "--logs", logs)
    assert result.returncode == 1, result.stderr
    table = result.stdout.partition("No GPU")[2]
    (failure,) = [line for line in table.splitlines() if line.startswith("FAILED")]
    assert failure.startswith("FAILED: run --wrong: it ended with status 2")
    assert "unrecognized arguments: --wrong" in failure
    assert "no regenerated answers" not in result.stdout

    rows, figures = rows_of(table), json.loads((logs / "figures.json").read_text())
    warm = rows["From the command to the first step, warm: seconds"]
    assert warm == [f"{figures['warm start: seconds']:.0f}"]
    length = json.loads((logs / "run-eval.log").read_text().splitlines()[-1])["acceptance_length"]
    assert rows["Acceptance length with the defaults"] == [f"{length:.3f}"]
    steps = [json.loads(line) for line in (logs / "run.jsonl").read_text().splitlines()]
    rates = [step["tokens_per_second"] for step in steps[-2:]]
    assert min(rates) <= figures["run: tokens/s"] <= max(rates)
