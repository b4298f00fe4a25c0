"""The steps of docs/trainer/guide.md, one after another."""

import pytest

from dflash_reference import evaluate, export, regenerate, train

from .tiny import read_metrics


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_from_prompts_to_an_export_whose_acceptance_training_foretold(
    configure, target_folder, data, tmp_path, device
):
    answers, on_device = tmp_path / "answers.jsonl", {"device": device, "dtype": "float32"}
    regenerate(target_folder("qwen3"), data, answers, max_new_tokens=12, **on_device)
    config = configure(
        "qwen3",
        data=answers,
        steps=12,
        learning_rate=1e-2,
        labels="target",
        target_devices=[device],
        drafter_devices=[device],
        dtype="float32",
        compile=False,
        validation_data=data,
        validation_prompts=4,
        validation_tokens=12,
        report=True,
    )
    served = export(train(config), tmp_path / "served")
    result = evaluate(served, data, limit=4, max_new_tokens=12, **on_device)
    assert result.identical == 1.0
    assert result.acceptance_length == read_metrics(config.out)[-1]["acceptance_length"] > 1
    assert f"{result.acceptance_length:.2f}" in (config.out / "report.html").read_text()
