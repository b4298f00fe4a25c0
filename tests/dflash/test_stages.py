"""How work is shared among threads, and what the run says about its stages."""

import dataclasses
import json
import threading
import types

import pytest
import torch

from dflash_reference import InputError, StepMetrics, train
from dflash_reference._concurrency import streams
from dflash_reference._report.console import ProgressDisplay
from dflash_reference._target.taps import TapReader
from dflash_reference._training import step_options
from dflash_reference._training.meter import Balance
from dflash_reference._training.pipeline import Pipeline, load_targets
from dflash_reference._training.replica import Replica
from dflash_reference._training.sources import live_sources
from dflash_reference._training.workers import target_passes, thread_positions

from .runs import after_each_call, plan_for
from .tiny import write_rows

GPUS = [torch.device("cuda", index) for index in range(8)]


def test_one_long_sample_gets_a_drafter_thread_to_itself(configure, tmp_path):
    rows = [{"question": "Go", "answer": "a" * length} for length in (20, 90, 25, 30)]
    data = write_rows(tmp_path / "uneven.jsonl", rows)
    plan = plan_for(configure(data=data, anchors=100, drafter_devices=["cpu"] * 2))
    alone, others = thread_positions(plan, 1)
    assert [len(plan.sample_at(position)) for position in alone] == [plan.longest_sample]
    assert others == sorted({4, 5, 6, 7} - set(alone))


@pytest.mark.parametrize("keep_gib", [0, 1])
def test_packed_target_passes_change_nothing(configure, monkeypatch, keep_gib):
    monkeypatch.setattr(streams, "_PIECE_BYTES", 4096)
    plan = plan_for(configure(steps=8, target_devices=["cpu"] * 2, keep_gib=keep_gib))
    packed = dataclasses.replace(plan, target_tokens=200)
    passes = list(target_passes(packed))
    assert [position for _, each in passes for position in each] == list(range(32))
    assert all(sum(len(plan.sample_at(at)) for at in each) <= 200 for _, each in passes)
    assert len(passes) < 16
    targets = load_targets(plan)
    frozen = targets[plan.target_devices[0]].embed_and_head
    pipelines = [Pipeline(each, live_sources(each, targets), frozen) for each in (plan, packed)]
    weights = [pipeline.run(lambda _: None) for pipeline in pipelines]
    torch.testing.assert_close(*weights, atol=5e-5, rtol=0)


@pytest.mark.parametrize(
    ("target_cost", "drafter_cost", "bottleneck", "split"),
    [(1, 10, "drafter", (1, 3)), (10, 1, "target", (3, 1))],
)
def test_a_stage_is_judged_by_its_work_and_not_by_what_the_queue_let_through(
    configure, monkeypatch, target_cost, drafter_cost, bottleneck, split
):
    """Each thread has a clock of its own, which only a sample's work moves."""
    clock = threading.local()

    def advance(seconds):
        clock.now = getattr(clock, "now", 0.0) + seconds
        return clock.now

    monkeypatch.setattr(streams, "time", types.SimpleNamespace(perf_counter=lambda: advance(0)))
    after_each_call(monkeypatch, TapReader, "read", lambda *_: advance(target_cost))
    after_each_call(monkeypatch, Replica, "_add_chunk", lambda *_: advance(drafter_cost))
    devices = {"target_devices": ["cpu"] * 2, "drafter_devices": ["cpu"] * 2}
    steps = []
    train(
        configure(batch_size=6, chunk_slots=32, queue_gib=2.5e-5, **devices), on_step=steps.append
    )
    for step in steps:
        assert step.target_tokens_per_second == pytest.approx(step.tokens / (3 * target_cost))
        assert step.drafter_tokens_per_second == pytest.approx(step.tokens / (3 * drafter_cost))
        assert (step.bottleneck, step.suggested_split) == (bottleneck, split)


def test_waiting_is_the_rest_of_the_step():
    figures = Balance(GPUS[:5], GPUS[5:], 12).add_step(1000, 4.0, 5.0, [4.0, 3.0, 2.0])
    assert figures == {
        "target_tokens_per_second": 1000,
        "drafter_tokens_per_second": 250,
        "target_wait_seconds": 3.0,
        "drafter_wait_seconds": 1.0,
        "bottleneck": "drafter",
        "suggested_split": (2, 6),
    }


@pytest.mark.parametrize(
    ("targets", "drafters", "batch_size", "target_work"),
    [
        (GPUS[:5], GPUS[5:], 12, 5.0),  # balanced
        (GPUS[:5], GPUS[5:], 3, 1.0),  # a fourth drafter would have no sample
        (GPUS[:4], GPUS[4:], 12, 2.4),  # of five drafters, some would still take three samples
        (GPUS[:1] * 2, GPUS[:1] * 2, 12, 0.1),  # one card
        ([torch.device("cpu")] * 2, GPUS[:2], 12, 0.1),
    ],
)
def test_no_split_is_suggested_that_would_not_help(targets, drafters, batch_size, target_work):
    figures = Balance(targets, drafters, batch_size).add_step(
        9, 1, target_work, [1.0] * len(drafters)
    )
    assert figures["suggested_split"] is None


def test_the_display_names_both_stages_and_the_bottleneck(capsys):
    figures = Balance(GPUS[:5], GPUS[5:], 12).add_step(1000, 4.0, 5.0, [4.0, 3.0, 2.0])
    common = {"loss": 1, "gradient_norm": 1, "learning_rate": 1, "elapsed_seconds": 4}
    with ProgressDisplay("step") as display:
        display.step(
            StepMetrics(
                step=1,
                total_steps=1,
                tokens=1000,
                tokens_per_second=250,
                queue_fill=1,
                **common,
                **figures,
            )
        )
    assert capsys.readouterr().err.endswith(
        "target 1,000 tokens/s, waits 75%  drafter 250 tokens/s, waits 25%  bottleneck: drafter"
        "  try 2 target and 6 drafter devices\n"
    )


@pytest.mark.parametrize(("steps", "traced"), [(1, 1), (4, 3), (12, 3)])
def test_a_profile_holds_a_few_steps_of_every_thread(configure, steps, traced):
    config = configure(steps=steps, profile=True, drafter_devices=["cpu"] * 2, queue_gib=5e-5)
    train(config)
    events = json.loads((config.out / "trace.json").read_text())["traceEvents"]
    threads = {
        name: [event["tid"] for event in events if event.get("name") == name]
        for name in ("drafter step", "aten::mm")
    }
    assert len(threads["drafter step"]) == 2 * traced
    assert len(set(threads["aten::mm"])) == 3


def test_a_thread_that_dies_while_the_profiler_waits_ends_the_run(configure, monkeypatch):
    def fail(*_):
        raise MemoryError("injected")

    monkeypatch.setattr("dflash_reference._training.workers.make_current", fail)
    with pytest.raises(MemoryError, match="injected"):
        train(configure(steps=2, profile=True))


@pytest.mark.parametrize("setting", [{"fp8": "head"}, {"cuda_graphs": True}])
def test_gpu_options_are_refused_on_the_cpu(configure, setting):
    with pytest.raises(InputError, match="GPUs"):
        train(configure(**setting))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, "all"), ({"intermediate_size": 23}, "head"), ({"vocabulary": "seen"}, "off")],
)
def test_the_default_is_as_much_fp8_as_the_shapes_allow(configure, monkeypatch, settings, expected):
    monkeypatch.setattr(step_options, "_LEAST_FP8_WIDTH", 0)
    monkeypatch.setattr(step_options, "FP8_MULTIPLE", 2)
    config = configure(drafter_devices=["cuda:20"], dtype="bfloat16", dry_run=True, **settings)
    assert plan_for(config).fp8 == expected
