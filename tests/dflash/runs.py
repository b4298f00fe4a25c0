"""What tests of whole runs share."""

import dataclasses

import pytest
import torch
from safetensors.torch import load_file

from dflash_reference import train
from dflash_reference._data.sources import sources_of
from dflash_reference._target.info import TargetInfo
from dflash_reference._training.plan import choose_hardware, make_plan
from dflash_reference._training.tokens import tokenize_to_store

from .tiny import read_metrics

_FIGURES = ("step", "total_steps", "loss", "gradient_norm", "learning_rate", "tokens")


class Stop(Exception):
    pass


def plan_for(config):
    info = TargetInfo(config.target)
    hardware = choose_hardware(config, info)
    samples = tokenize_to_store(sources_of(config)[0], info, hardware.max_length)
    return make_plan(config, info, hardware, samples)


def after_each_call(monkeypatch, owner, name, hook):
    original = getattr(owner, name)

    def hooked(*args, **options):
        result = original(*args, **options)
        hook(*args)
        return result

    monkeypatch.setattr(owner, name, hooked)


def train_until(config, step):
    def stop(metrics):
        if metrics.step == step:
            raise Stop

    with pytest.raises(Stop):
        train(config, on_step=stop)
    return config


def resume(config, **changes):
    """Return the steps that were taken."""
    steps = []
    train(dataclasses.replace(config, resume=True, **changes), on_step=steps.append)
    return [metrics.step for metrics in steps]


def saved_steps(config):
    return [
        int(folder.name.removeprefix("step-"))
        for folder in sorted(config.out.glob("checkpoints/step-" + "[0-9]" * 8))
    ]


def result_of(config, figures):
    """The weights, and the figures that do not depend on timing."""
    rows = [[row[name] or 0 for name in figures] for row in read_metrics(config.out)]
    weights = load_file(config.out / "drafter" / "model.safetensors")
    return weights, torch.tensor(rows, dtype=torch.float64)


def assert_same_result(first, second, exactly=True, validated=False):
    figures = _FIGURES + ("acceptance_length",) * validated
    tolerance = {"atol": 0, "rtol": 0} if exactly else {"atol": 5e-5, "rtol": 1e-4}
    torch.testing.assert_close(result_of(first, figures), result_of(second, figures), **tolerance)
