"""Warm-up, weight decay, Muon, the first weights and the MLP's width."""

import functools
import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from dflash_reference import InputError, train
from dflash_reference._commands.train import dry_run
from dflash_reference._training import muon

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


def test_muon_takes_the_steps_of_torchs_own(monkeypatch):
    monkeypatch.setattr(muon, "_MOST_STACKED", 2 * 24 * 16)
    monkeypatch.setattr(muon, "_RISING_STEPS", 2)
    draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    start = [draw(shape) for shape in [(24, 16), (16, 40), (24, 16), (24, 16)]]
    ours, theirs = ([weight.clone() for weight in start] for _ in range(2))
    optimizers = [
        muon.Muon(ours, weight_decay=0.1),
        torch.optim.Muon(theirs, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
    ]
    for momentum in (0.9, 0.95, 0.95):
        for own, other in zip(ours, theirs, strict=True):
            own.grad = other.grad = draw(own.shape)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group.update(lr=0.1, momentum=momentum)
            optimizer.step()
    for first, own, other in zip(start, ours, theirs, strict=True):
        assert (own - other).norm() < 0.03 * (other - first).norm()  # torch's is in bfloat16


def test_a_run_with_muon_resumes_exactly_and_keeps_its_optimizer(configure):
    settings = {"optimizer": "muon", "architecture": "dspark", "drafter_devices": ["cpu"] * 2}
    train(unbroken := configure(**settings))
    config = train_until(configure(**settings), 2)
    with pytest.raises(InputError, match="--optimizer changed from muon to adamw"):
        resume(config, optimizer="adamw", accept_changes=True)
    resume(config, optimizer=None)
    assert_same_result(config, unbroken)

    state = load_file(max(config.out.glob("checkpoints/*/state.safetensors")))
    by_adamw = {key.partition("/")[2] for key in state if key.startswith("exp_avg_sq/")}
    assert {"norm.weight", "markov_head.markov_w1.weight"} <= by_adamw
    assert not {"fc.weight", "layers.0.mlp.up_proj.weight"} & by_adamw
    assert dry_run(configure(**settings)).memory[torch.device("cpu")]["checkpoint"] == sum(
        tensor.nbytes for tensor in state.values()
    )


def test_the_first_loss_is_near_chance_under_a_large_head(configure, tmp_path):
    folder = shutil.copytree(configure().target, tmp_path / "large")
    weights = load_file(folder / "model.safetensors")
    head = weights["model.embed_tokens.weight"]
    weights["lm_head.weight"] = 8 * torch.nn.functional.normalize(head.flip(0))
    (folder / "config.json").write_text(
        json.dumps(read_config(folder) | {"tie_word_embeddings": False})
    )
    save_file(weights, folder / "model.safetensors")
    train(config := configure(target=folder, steps=1))
    assert read_metrics(config.out)[0]["loss"] == pytest.approx(math.log(len(head)), abs=1.5)
