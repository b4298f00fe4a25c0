"""Warm-up, weight decay and the MLP's width."""

import pytest
import torch
from safetensors.torch import load_file

from dflash_reference import InputError, train

from .drafters import read_config
from .runs import assert_same_result, resume, train_until
from .tiny import read_metrics


@pytest.mark.parametrize(("ratio", "rising"), [(0, 0), (0.5, 3), (1, 6)])
def test_the_learning_rate_rises_for_that_share_of_the_steps(configure, ratio, rising):
    train(config := configure(warmup_ratio=ratio))
    rates = [row["learning_rate"] for row in read_metrics(config.out)]
    assert rates[:rising] == pytest.approx([1e-3 * (step + 1) / rising for step in range(rising)])
    assert rates[rising:] == sorted(rates[rising:], reverse=True)
    assert all(0 < rate < 1e-3 for rate in rates[rising:])


def test_weight_decay_shrinks_matrices_and_spares_norms(configure):
    start, plain, decayed = (
        load_file(train(configure(**changes)) / "model.safetensors")
        for changes in ({"steps": 0}, {"steps": 1}, {"steps": 1, "weight_decay": 50})
    )
    for name, weight in plain.items():
        shrinkage = 1e-3 * 50 * start[name] * (weight.dim() == 2)
        torch.testing.assert_close(decayed[name], weight - shrinkage, atol=1e-7, rtol=1e-5)


def test_a_resumed_run_keeps_all_three(configure):
    settings = {"warmup_ratio": 0.7, "weight_decay": 0.3, "intermediate_size": 24}
    train(unbroken := configure(**settings))
    config = train_until(configure(**settings), 2)
    with pytest.raises(InputError, match="--intermediate-size changed from 24 to 8"):
        resume(config, intermediate_size=8)
    resume(config, **dict.fromkeys(settings))
    assert_same_result(config, unbroken)
    assert read_config(config.out / "drafter")["intermediate_size"] == 24
