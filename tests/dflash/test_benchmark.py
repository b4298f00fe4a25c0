import pytest
import torch

from tests.harness import ROOT, run_python


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU it runs at full size")
def test_the_benchmark_runs_and_its_steps_agree():
    result = run_python(ROOT / "benchmarks" / "trainer", timeout=300)
    assert result.returncode == 0, result.stderr
    rows = [line.split("|") for line in result.stdout.splitlines() if line.startswith("| Ours |")]
    assert float(rows[0][-2]) < 0.05  # the gradient's distance from the plain step's
    assert "Thin target on the CPU" in result.stdout
