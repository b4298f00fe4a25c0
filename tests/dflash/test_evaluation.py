"""`eval` on benchmarks, by group, and with several drafters."""

import json
import statistics

import pytest

from dflash_reference import InputError, evaluate, generate, train
from dflash_reference._base.metrics import Answer, ratio_errors, standard_error
from dflash_reference._commands.cli import run
from dflash_reference._decoding.speculator import Speculator
from dflash_reference._target.model import Target

from .drafters import saved_drafter
from .test_report import HOSTILE, Page
from .tiny import write_rows

BENCHMARKS = {
    "mt_bench": [{"question_id": 81, "category": "writing", "turns": ["Write.", "Shorter."]}],
    "HumanEval": [
        {"task_id": "HumanEval/0", "prompt": "def f():\n", "canonical_solution": "  pass"}
    ],
    "math500": [{"problem": "1+1?", "solution": "So 2.", "answer": "2", "subject": "Algebra"}],
    "math": [{"problem": "Pi?", "level": "Level 1", "type": "Geometry", "solution": "3"}],
}


@pytest.fixture
def drafter(target_folder, tmp_path):
    saved_drafter(tmp_path / "drafter", target_folder())
    return tmp_path / "drafter"


def test_benchmarks_are_read_as_published_and_every_turn_is_answered(
    drafter, tmp_path, monkeypatch
):
    files = [write_rows(tmp_path / f"{name}.jsonl", rows) for name, rows in BENCHMARKS.items()]
    asked, speculate = [], Speculator.speculate

    def noted(self, prompt, limit):
        asked.append(self.target.info.tokenizer.decode(prompt))
        return speculate(self, prompt, limit)

    answer = "".join(generate(drafter, "Write.", max_new_tokens=4))
    monkeypatch.setattr(Speculator, "speculate", noted)
    result = evaluate(drafter, files, max_new_tokens=4)
    sizes = {name: group.prompts for name, group in result.groups.items()}
    assert sizes == {"writing": 2, "HumanEval.jsonl": 1, "Algebra": 1, "Geometry": 1}
    assert (result.prompts, result.identical, result.mismatch) == (5, 1, None)
    assert result.groups["writing"].standard_error is None  # two turns are one sample
    _warm_up, first, second, *others = asked
    assert second.startswith(first + answer)
    for prompt, text in zip([second, *others], ("Shorter.", "def f", "1+1?", "Pi?"), strict=True):
        assert text in prompt
    by_file = evaluate(drafter, files, max_new_tokens=2, group_by="file", limit=2)
    assert list(by_file.groups) == ["mt_bench.jsonl", "HumanEval.jsonl"]


def test_maths_bare_results_are_not_trained_on(configure, tmp_path):
    with pytest.raises(InputError, match="--prompt-column"):
        train(configure(data=write_rows(tmp_path / "math.jsonl", BENCHMARKS["math500"])))


def test_the_standard_error_is_that_of_a_ratio():
    def error(*samples):
        return standard_error(ratio_errors([[[0] * size for size in each] for each in samples]))

    assert error([1, 3], [4, 4], [1, 1]) == pytest.approx(statistics.stdev([2, 4, 1]) / 3**0.5)
    # 7 tokens in 4 passes: the residuals are 4 - 1.75 and 3 - 5.25.
    assert error([4], [1, 1, 1]) == pytest.approx(2 * 2.25 / 4)
    assert error([2, 3]) is None


def test_drafters_are_compared_row_by_row(drafter, target_folder, tmp_path, monkeypatch, capsys):
    def speculate(self, prompt, _limit):
        """One pass, whose length follows the prompt's, and is 1 more with larger blocks."""
        return [[65], [65] * (1 + len(prompt) % 2 + (self.block_size > 4))]

    monkeypatch.setattr(Speculator, "speculate", speculate)
    monkeypatch.delattr(Speculator, "decode_plainly")
    saved_drafter(other := tmp_path / "other", target_folder(), block_size=5)
    rows = [{"prompt": text, "category": name} for name in (HOSTILE, "b") for text in ("x", "xx")]
    data, page = write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "page.html"
    flags = f"eval --drafter {drafter} --compare {other} --data {data} --no-baseline".split()
    assert run([*flags, "--json"]) == 0
    (found,) = (first := json.loads(capsys.readouterr().out))["compared"]
    assert (first["acceptance_length"], first["speedup"], first["identical"]) == (1.5, None, None)
    assert (found["drafter"], found["difference"], found["difference_error"]) == (str(other), 1, 0)
    assert found["groups"]["b"]["standard_error"] == pytest.approx(0.5)

    assert run([*flags, "--report", str(page)]) == 0
    cells = [[cell.text for cell in row] for row in Page(page)["groups"].iter("tr")]
    assert cells[0] == ["group", "drafter", "prompts", "acceptance length", "difference"]
    assert cells[2] == [HOSTILE, str(other), "2", "2.50 ± 0.50", "+1.00 ± 0.00"]
    assert f"all {other} 4 2.50 ± 0.29 +1.00 ± 0.00" in " ".join(capsys.readouterr().out.split())


def test_samples_depend_on_neither_the_baseline_nor_other_drafters(
    drafter, data, target_folder, tmp_path, monkeypatch
):
    seen = []
    monkeypatch.setattr(
        "dflash_reference._decoding.compare.Answer", lambda *a: seen.append(a) or Answer(*a)
    )
    saved_drafter(tmp_path / "other", target_folder(), target_layer_ids=(1,))
    options = {"limit": 2, "max_new_tokens": 6, "temperature": 1}
    evaluate(tmp_path / "other", data, compare=drafter, **options)
    evaluate(drafter, data, baseline=False, **options)
    assert seen[1:4:2] == seen[4:]


def test_a_smaller_block_is_exact_and_bad_drafters_are_refused_early(
    drafter, data, target_folder, tmp_path, monkeypatch
):
    result = evaluate(drafter, data, limit=1, max_new_tokens=8, block_size=2)
    assert (result.identical, len(result.acceptance_by_position)) == (1, 1)
    monkeypatch.delattr(Target, "load")
    with pytest.raises(InputError, match="--block-size must be at most 4"):
        evaluate(drafter, data, block_size=5)
    saved_drafter(tmp_path / "deep", target_folder(), num_target_layers=9)
    with pytest.raises(InputError, match=r"--compare .*deep: the drafter needs"):
        evaluate(drafter, data, compare=[tmp_path / "deep"])


def test_a_mismatch_is_explained_and_measured(drafter, data, monkeypatch, caplog):
    decode_plainly, gaps = Speculator.decode_plainly, []

    def second_best(self, prompt, limit):
        """Choose the runner-up as the second token."""
        tokens = decode_plainly(self, prompt, limit)
        top = self.target.logits(self._target_runner._tensor(prompt + tokens[:1]))[-1].topk(2)
        gaps.append(float(top.values[0] - top.values[1]))
        return [tokens[0], int(top.indices[1]), *tokens[2:]]

    monkeypatch.setattr(Speculator, "decode_plainly", second_best)
    result = evaluate(drafter, data, limit=1, max_new_tokens=4)
    assert result.identical == 0
    assert "near-tie" in result.mismatch
    assert f"at most {gaps[0]:.2g} apart ({data}" in result.mismatch
    assert "new token 2)" in result.mismatch
    assert result.mismatch in caplog.text
