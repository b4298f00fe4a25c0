"""Two Gloo processes on loopback."""

import dataclasses
import os
import signal
import socket

import pytest
import torch
from safetensors.torch import load_file

from dflash_reference import train
from dflash_reference._settings.config_file import write_config_file
from dflash_reference._target.taps import TapReader
from tests.harness import PATIENCE, ChildFailed, in_fresh_process, run_python, spawn

from .runs import after_each_call, assert_same_result, resume, saved_steps, train_until


def _as_process(rank, port, config, at_step_3):
    place = {"RANK": rank, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()})
    samples = []
    after_each_call(pytest.MonkeyPatch(), TapReader, "read", lambda _, ids: samples.extend(ids))

    def on_step(metrics):
        if metrics.step == 3 and at_step_3:
            os.kill(os.getpid(), at_step_3)

    train(config, on_step=on_step)
    return len(samples)


def start_two(configs, signals=(None, None)):
    """No launcher, so nothing else ends the one that is left."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    return [
        spawn(in_fresh_process, _as_process, rank, port, configs[rank], signals[rank])
        for rank in (0, 1)
    ]


# The command, except that process 1 dies in its first start's fourth update.
DYING_ONCE = """
import itertools, os, signal
from dflash_reference._commands.cli import main
from dflash_reference._training.shard import Shard

if (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == ("1", "0"):
    update, steps = Shard.update, itertools.count(1)
    die = lambda: os.kill(os.getpid(), signal.SIGKILL)
    Shard.update = lambda *a: die() if next(steps) == 4 else update(*a)
main()
"""


def test_torchrun_resumes_restarts_and_matches_one_process(configure, data, tmp_path):
    settings = {"steps": None, "epochs": 3, "batch_size": 5}  # which leaves one for the last step
    settings["position_weights"] = "dpace"  # whose sum of weights the processes must exchange
    settings |= {"validation_data": data, "validation_prompts": 1, "validate_every": 3}
    settings["validation_tokens"] = 4
    train(alone := configure(**settings))
    config = train_until(configure(drafter_devices=["cpu"] * 2, **settings), 2)
    write_config_file(tmp_path / "run.toml", config)
    (tmp_path / "command.py").write_text(DYING_ONCE)
    result = run_python(
        *["-m", "torch.distributed.run", "--nproc-per-node", 2, "--rdzv-backend", "c10d"],
        *["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1", "--max-restarts", 1],
        *[tmp_path / "command.py", "train", "--config", tmp_path / "run.toml", "--resume"],
        timeout=PATIENCE,
    )
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("in each of 2 processes") == 2
    assert result.stdout.count("The drafter is in") == 1
    assert_same_result(config, alone, exactly=False, validated=True)
    best = [load_file(each.out / "best" / "model.safetensors") for each in (config, alone)]
    torch.testing.assert_close(*best, atol=5e-5, rtol=1e-4)


def test_the_death_of_either_ends_the_other_and_both_resume(configure):
    unbroken = configure(steps=8)
    # The processes need not have the same threads.
    changes = [{}, {"drafter_devices": ["cpu"] * 2}]

    def both(config, **more):
        return [dataclasses.replace(config, **own, **more) for own in changes]

    assert [each.result() for each in start_two(both(unbroken))] == [16, 16]
    train(alone := configure(steps=8))
    assert_same_result(unbroken, alone, exactly=False)

    for signals in ((signal.SIGKILL, None), (None, signal.SIGKILL)):
        config = configure(steps=8, save_every=1)
        for number, process in zip(signals, start_two(both(config), signals), strict=True):
            with pytest.raises(ChildFailed, match="crashed" if number else "another process"):
                process.result()
    left = 2 * (8 - saved_steps(config)[-1])
    assert left in (10, 12)  # the other may not have finished the fatal step
    assert [each.result() for each in start_two(both(config, resume=True))] == [left, left]
    assert_same_result(config, unbroken)
    assert resume(config) == []


@pytest.mark.parametrize(
    ("change", "named"),
    [({"seed": 1}, "seed"), ({"drafter_devices": ["cpu"] * 2}, "the number of drafter threads")],
)
def test_processes_with_different_settings_are_refused(configure, change, named):
    config = configure(optimizer="muon")
    for process in start_two([config, dataclasses.replace(config, **change)]):
        with pytest.raises(ChildFailed, match=f"processes 0 and 1 differ in {named}"):
            process.result()
