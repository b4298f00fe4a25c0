"""The whole pipeline, against its stages' own times, one thread, and one lock."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from common import (
    DEVICE,
    ON_GPU,
    SIZE,
    free_memory,
    hybrid_target,
    peak_gib,
    qwen3_target,
    random_weights,
    seconds_per_call,
)
from plans import plan_for, spread_lengths
from table import print_head, print_row

from dflash_reference._concurrency.streams import Event
from dflash_reference._target.model import Target
from dflash_reference._training.pipeline import Pipeline
from dflash_reference._training.plan import Plan
from dflash_reference._training.sources import QueueItem, live_sources
from dflash_reference._training.workers import target_passes


class _Case(NamedTuple):
    name: str
    make_target: Callable[[Path], Target]
    steps: int
    batch_size: int


def _thin_target(folder: Path) -> Target:
    """A second device to overlap with. It has the real width and taps, and almost nothing else."""
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
    return qwen3_target(
        SIZE, torch.device("cpu"), folder, num_hidden_layers=6, intermediate_size=64, **heads
    )


_CASES = [
    _Case("Reference, one card", hybrid_target, steps=6 if ON_GPU else 1, batch_size=2),
    _Case("Thin target on the CPU", _thin_target, steps=10 if ON_GPU else 2, batch_size=1),
]


def compare_pipelines(folder: Path) -> None:
    print_head(
        "Pipeline: seconds for a short run, with filling and draining",
        *("Case", "Target alone", "Drafter alone", "Pipeline"),
        *("Share of what they allow", "One thread", "One lock", "Peak GiB"),
    )
    for case in _CASES:
        free_memory()
        _compare(case, case.make_target(folder), folder)


def warm_pipeline(plan: Plan, target: Target) -> Pipeline:
    """Build a pipeline and run it, so that later runs compile, record and pin nothing."""
    sources = live_sources(plan, {target.device: target})
    weights = random_weights(plan.drafter)
    pipeline = Pipeline(plan, sources, target.embed_and_head, first_weights=weights)
    time_run(pipeline)
    for worker in pipeline.target_workers + pipeline.drafter_workers:
        worker.warm_up = lambda: None
    if plan.target_graphs:  # a bucket is captured when it comes again
        time_run(pipeline)
    return pipeline


def time_run(pipeline: Pipeline) -> float:
    return seconds_per_call(lambda: pipeline.run(lambda _: None), calls=1, warm_ups=0)


class OneThread:
    """Times the work of a pipeline's one target and one drafter thread in the calling thread."""

    def __init__(self, plan: Plan, pipeline: Pipeline) -> None:
        self._plan, self._pipeline, self._cores = plan, pipeline, torch.get_num_threads()
        (self._producer,), (self._consumer,) = pipeline.target_workers, pipeline.drafter_workers
        self._passes = {position: each for _, each in target_passes(plan) for position in each}
        self._ready: dict[int, QueueItem] = {}
        self.target_alone()  # pins host memory, which later passes reuse

    def target_alone(self) -> float:
        self._ready.clear()
        return self._time(lambda: list(map(self._take_or_make, self._passes)))

    def drafter_alone(self) -> float:
        """Train on the hidden states that `target_alone` left."""
        return self._time(self._consume)

    def both_by_turns(self) -> float:
        self._ready.clear()
        return self._time(self._consume)

    def _time(self, work: Callable[[], object]) -> float:
        with self._pipeline.settings():
            return seconds_per_call(work, calls=1, warm_ups=0)

    def _consume(self) -> None:
        for step in self._plan.steps:
            self._consumer.step(step, self._take_with_all_cores, Event(DEVICE))

    def _take_or_make(self, position: int) -> QueueItem:
        if position not in self._ready:
            positions = self._passes[position]
            self._ready.update(zip(positions, self._producer.deliver(positions), strict=True))
        return self._ready[position]

    def _take_with_all_cores(self, position: int) -> QueueItem:
        """One thread has them all. Compiled code must not see that, or it compiles again."""
        share = torch.get_num_threads()
        torch.set_num_threads(self._cores if self._plan.target_devices[0].type == "cpu" else share)
        item = self._take_or_make(position)
        torch.set_num_threads(share)
        return item


class _Guard:
    """What every compiled call runs inside."""

    def __init__(self) -> None:
        self.lock: Any = contextlib.nullcontext()
        self._compile = torch.compile

    def compile(self, function: Any, **options: Any) -> Callable[..., Any]:
        compiled = self._compile(function, **options)

        def call(*args: Any, **kwargs: Any) -> Any:
            with self.lock:
                return compiled(*args, **kwargs)

        return call


def _plan(case: _Case, target: Target, folder: Path) -> Plan:
    taps = SIZE.drafter.target_layer_ids
    taps = taps if max(taps) < len(target.layers) - 1 else tuple(range(len(taps)))
    return plan_for(
        dataclasses.replace(SIZE, drafter=dataclasses.replace(SIZE.drafter, target_layer_ids=taps)),
        folder,
        spread_lengths(SIZE, case.steps * case.batch_size),
        steps=case.steps,
        batch_size=case.batch_size,
        target_devices=[str(target.device)],
        drafter_devices=[str(DEVICE)],
    )


def _compare(case: _Case, target: Target, folder: Path) -> None:
    plan, guard = _plan(case, target, folder), _Guard()
    with mock.patch.object(torch, "compile", guard.compile):
        pipeline = warm_pipeline(plan, target)
    alone = OneThread(plan, pipeline)
    *stages, serial = alone.target_alone(), alone.drafter_alone(), alone.both_by_turns()
    allowed = sum(stages) if ON_GPU and target.device == DEVICE else max(stages)
    threaded, peak = time_run(pipeline), peak_gib()
    guard.lock = threading.Lock()
    print_row(
        case.name,
        *(f"{seconds:.2f}" for seconds in (*stages, threaded)),
        *(f"{allowed / threaded:.1%}", f"{serial:.2f}", f"{time_run(pipeline):.2f}", f"{peak:.1f}"),
    )
