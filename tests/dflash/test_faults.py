"""However a run ends, it says why and can go on. A fixture checks that no thread is left."""

import collections
import gc
import os
import signal
import threading

import pytest
import torch

import torch_threadsafe_compile
from dflash_reference import train
from dflash_reference._base.heartbeat import beat
from dflash_reference._commands import cli
from dflash_reference._concurrency import threads, watchdog
from dflash_reference._concurrency.ordered_queue import Closed
from dflash_reference._settings.config_file import write_config_file
from dflash_reference._target.taps import TapReader
from dflash_reference._training.checkpoints import Checkpointer, Checkpoints
from dflash_reference._training.logs import Logs
from dflash_reference._training.optimizer import ShardedOptimizer
from dflash_reference._training.replica import Replica
from dflash_reference._training.run import TrainingRun
from dflash_reference._training.shard import Shard
from dflash_reference._training.validation import Validator
from tests.harness import Gate, wait

from .runs import after_each_call, assert_same_result, resume, saved_steps, train_until
from .tiny import read_metrics

# Each stage's thread, and a call that it makes in every step.
STAGES = {
    "target": ("target-1", TapReader, "read"),
    "backward": ("drafter-1", Replica, "accumulate"),
    "gradient sum": ("drafter-0", ShardedOptimizer, "_add_others_gradients"),
    "update": ("drafter-1", Shard, "update"),
    "validation": ("MainThread", Validator, "score"),
    "metrics": ("MainThread", Logs, "sync"),
    "checkpoint": ("checkpoint", Checkpoints, "write"),
}


@pytest.fixture
def busy(configure, data):
    """Settings that use every stage in every step."""
    threads = {"target_devices": ["cpu"] * 2, "drafter_devices": ["cpu"] * 2}
    validation = {"validate_every": 1, "validation_prompts": 1, "validation_tokens": 2}
    return lambda **changes: configure(
        **{"save_every": 1, "validation_data": data, **threads, **validation, **changes}
    )


def in_stage(monkeypatch, stage, hook):
    """Call `hook` in that stage, from the time that there is a checkpoint."""
    thread, owner, name = STAGES[stage]
    is_saved = threading.Event()

    def in_thread(*args):
        if is_saved.is_set() and threading.current_thread().name == thread:
            hook(*args)

    def hold_first_step(saver, *_):
        if not is_saved.is_set():
            saver.finish()
            is_saved.set()

    after_each_call(monkeypatch, owner, name, in_thread)
    after_each_call(monkeypatch, Checkpointer, "start", hold_first_step)


def assert_resumes(config, busy, error):
    last = max(config.out.glob("checkpoints/*"))
    assert f"The last good checkpoint is {last}: continue with --resume." in error.__notes__
    assert not (config.out / "drafter").exists()
    assert {patch["state"] for patch in torch_threadsafe_compile.status().values()} == {"disabled"}
    resume(config)
    train(unbroken := busy())
    assert_same_result(config, unbroken, validated=True)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(
    ("kind", "remedy"), [(RuntimeError, "correct the cause"), (torch.OutOfMemoryError, "memory")]
)
def test_an_error_in_any_stage(busy, monkeypatch, stage, kind, remedy):
    def fail(*_):
        raise kind("injected")

    config = busy()
    with monkeypatch.context() as patch, pytest.raises(kind, match="injected") as raised:
        in_stage(patch, stage, fail)
        train(config)
    notes, thread = "\n".join(raised.value.__notes__), STAGES[stage][0]
    assert f"Remedy: {remedy}" in notes
    assert thread == "MainThread" or f"Raised in thread {thread}." in notes
    assert_resumes(config, busy, raised.value)


def test_the_cause_is_raised_and_not_a_thread_that_it_stopped():
    has_echoed = threading.Event()

    def echo():
        raise Closed

    def fail():
        wait(has_echoed)
        raise MemoryError

    with pytest.raises(MemoryError), threads.ThreadGroup(has_echoed.set) as group:
        group.start("echo", echo)
        group.start("cause", fail)


def _spoil_target(reader, _documents):
    reader.read = lambda ids: [(t * torch.nan, f) for t, f in TapReader.read(reader, ids)]


@pytest.mark.parametrize(
    ("stage", "spoil"),
    [
        ("target", _spoil_target),
        ("backward", lambda replica, *_: replica.loss.fill_(torch.inf)),
        ("backward", lambda replica, *_: replica.gradients["fc.weight"].fill_(torch.nan)),
        ("update", lambda shard, *_: next(iter(shard.masters.values())).fill_(torch.nan)),
    ],
)
def test_a_value_that_is_not_finite_never_reaches_a_checkpoint(busy, monkeypatch, stage, spoil):
    config = busy()
    with monkeypatch.context() as patch, pytest.raises(FloatingPointError) as raised:
        in_stage(patch, stage, spoil)
        train(config)
    assert "lower --learning-rate" in str(raised.value)
    assert_resumes(config, busy, raised.value)


@pytest.fixture
def watch(monkeypatch):
    """Watchdogs whose time passes only when the test calls `tick`."""
    watchdogs = []
    monkeypatch.setattr(watchdog.Watchdog, "_watch", lambda self: watchdogs.append(self))
    return watchdogs


@pytest.mark.parametrize("stage", STAGES)
def test_a_stall_in_any_stage_is_reported_and_ends_the_run(busy, monkeypatch, watch, caplog, stage):
    first = threading.Lock()

    def stuck_here(*_):
        if first.acquire(blocking=False):
            for _ in range(3 * watchdog._TICKS + 1):
                watch[0].tick()

    config, thread = busy(stall_seconds=7), STAGES[stage][0]
    with monkeypatch.context() as patch, pytest.raises(TimeoutError, match=thread) as raised:
        in_stage(patch, stage, stuck_here)
        train(config)
    report = next(text for text in caplog.messages if "no progress for 7 s" in text)
    assert all(text in report for text in ("in stuck_here", "Thread MainThread", "drafter-0:"))
    assert "--stall-seconds" in str(raised.value)
    assert_resumes(config, busy, raised.value)


def test_the_watchdog_ends_a_run_whose_thread_never_returns(configure, monkeypatch, caplog):
    gate = Gate()
    monkeypatch.setattr(threads, "_JOIN_TIMEOUT_SECONDS", 0.01)
    after_each_call(monkeypatch, TapReader, "read", lambda *_: gate.park())
    tick = watchdog.Watchdog.tick
    monkeypatch.setattr(
        watchdog.Watchdog, "tick", lambda self: gate.reached.is_set() and tick(self)
    )
    monkeypatch.setattr(watchdog, "_EXIT", 10**6)
    with pytest.raises(TimeoutError, match="target-0"):
        train(configure(stall_seconds=0.2))
    (stuck,) = (thread for thread in threading.enumerate() if thread.name == "target-0")
    gate.open()
    stuck.join()
    assert "Still busy, and will end after the current call: target-0" in caplog.text


def test_progress_keeps_the_watchdog_quiet(watch, caplog):
    with watchdog.Watchdog(1) as dog:
        for tick in range(200):
            dog.tick()
            if tick % (watchdog._TICKS - 1) == 0:
                beat()
    assert not caplog.messages


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_in_any_stage_saves_and_exits(
    busy, monkeypatch, tmp_path, capsys, stage, number, status
):
    config, first = busy(steps=10**6, save_every=2), threading.Lock()
    write_config_file(tmp_path / "run.toml", config)
    handler = signal.getsignal(number)
    in_stage(monkeypatch, stage, lambda *_: first.acquire(False) and os.kill(os.getpid(), number))
    assert cli.run(["train", "--config", str(tmp_path / "run.toml")]) == status
    assert saved_steps(config)[-1] == len(read_metrics(config.out))
    assert "continue with --resume" in capsys.readouterr().err
    assert signal.getsignal(number) == handler


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_during_the_export_is_raised_after_it(configure, monkeypatch, number):
    before = signal.signal(number, signal.SIG_DFL)
    after_each_call(monkeypatch, TrainingRun, "_save_last", lambda _: os.kill(os.getpid(), number))
    try:
        with pytest.raises(SystemExit, match=str(128 + number)):
            train(config := configure(steps=1))
    finally:
        signal.signal(number, before)
    assert (config.out / "drafter").is_dir()


def test_a_signal_in_the_middle_of_an_update_loses_nothing(configure, monkeypatch):
    """One thread has updated its shard. The other starts once the run is stopping."""
    is_half_done, is_stopping = threading.Event(), threading.Event()
    update, steps = Shard.update, collections.Counter()

    def unevenly(shard, *args):
        steps[shard] += 1
        if steps[shard] == 3 and threading.current_thread().name == "drafter-1":
            wait(is_half_done)
            os.kill(os.getpid(), signal.SIGTERM)
            wait(is_stopping)
        figures = update(shard, *args)
        if steps[shard] == 3:
            is_half_done.set()
        return figures

    config, unbroken = (configure(drafter_devices=["cpu"] * 2) for _ in range(2))
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Shard, "update", unevenly)
        after_each_call(patch, ShardedOptimizer, "abort", lambda _: is_stopping.set())
        train(config)
    assert resume(config) == [4, 5, 6]
    train(unbroken)
    assert_same_result(config, unbroken)


def test_an_error_in_on_step_stops_at_that_step(configure):
    config = train_until(configure(steps=10**6, drafter_devices=["cpu"] * 2), 2)
    assert [row["step"] for row in read_metrics(config.out)] == [1, 2]
    assert saved_steps(config) == [2]


def test_a_diverging_run_says_so_without_a_traceback(configure, tmp_path, capsys):
    write_config_file(tmp_path / "run.toml", configure(learning_rate=1e30))
    assert cli.run(["train", "--config", str(tmp_path / "run.toml")]) == 1
    output = capsys.readouterr().err
    assert "lower --learning-rate" in output
    assert "Traceback" not in output


def test_no_object_piles_up_over_thousands_of_steps(configure, data):
    counts = {}

    def count(metrics):
        if metrics.step in (200, 2000):
            gc.collect()
            counts[metrics.step] = len(gc.get_objects())

    small = {"layers": 1, "batch_size": 1, "anchors": 1, "keep_gib": 1, "taps": [0]}
    validation = {"validation_data": data, "validation_prompts": 1, "validation_tokens": 2}
    train(
        configure(steps=2010, save_every=30, validate_every=30, **small, **validation),
        on_step=count,
    )
    assert counts[2000] - counts[200] < 900  # half an object a step; those in flight vary
