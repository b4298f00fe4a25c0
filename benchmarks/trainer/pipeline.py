"""The whole pipeline, against its stages' own times, one thread, and one lock."""

import contextlib
import dataclasses
import functools
import json
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import transformers
from common import (
    DEVICE,
    ON_GPU,
    SIZE,
    SMALL,
    Size,
    as_target,
    free_memory,
    hybrid_target,
    peak_gib,
    random_model,
    random_weights,
    seconds_per_call,
)
from table import print_head, print_row

from dflash_reference import TrainConfig
from dflash_reference._concurrency.streams import Event
from dflash_reference._data.sources import Source
from dflash_reference._target.info import TargetInfo
from dflash_reference._target.model import Target
from dflash_reference._training.pipeline import Pipeline
from dflash_reference._training.plan import Plan, choose_hardware, make_plan
from dflash_reference._training.sources import QueueItem, live_sources
from dflash_reference._training.tokens import tokenize_to_store
from dflash_reference._training.workers import target_passes


class _Case(NamedTuple):
    name: str
    make_target: Callable[[Path], Target]
    size: Size
    steps: int
    batch_size: int
    threads: tuple[int, int] = (1, 1)


def _qwen3(size: Size, device: torch.device, folder: Path, **shape: int) -> Target:
    drafter = size.drafter
    config = transformers.Qwen3Config(
        vocab_size=drafter.vocab_size,
        hidden_size=drafter.hidden_size,
        tie_word_embeddings=True,
        **shape,
    )
    return as_target(random_model(config).to(device), folder)


def _thin_target(folder: Path) -> Target:
    """A second device to overlap with. It has the real width and taps, and almost nothing else."""
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
    return _qwen3(
        SIZE, torch.device("cpu"), folder, num_hidden_layers=6, intermediate_size=64, **heads
    )


def _small_target(folder: Path) -> Target:
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
    return _qwen3(SMALL, DEVICE, folder, num_hidden_layers=8, intermediate_size=3072, **heads)


CASES = [
    _Case("Reference, one card", hybrid_target, SIZE, steps=6 if ON_GPU else 2, batch_size=2),
    *[_Case("Small, one card", _small_target, SMALL, 50, batch_size=6, threads=(2, 3))] * ON_GPU,
    _Case("Thin target on the CPU", _thin_target, SIZE, steps=10 if ON_GPU else 3, batch_size=1),
]


def compare_pipelines(folder: Path) -> None:
    print_head(
        "Pipeline: seconds for a short run, with filling and draining",
        *("Case", "Threads", "Target alone", "Drafter alone", "Pipeline"),
        *("Share of what they allow", "One thread", "One lock", "Peak GiB"),
    )
    for case in CASES:
        free_memory()
        _compare(case, case.make_target(folder), folder)


def _plan(case: _Case, target: Target, folder: Path) -> Plan:
    """Lengths are spread evenly on a log scale, from a 64th of the longest."""
    size, data, random = case.size, folder / "data.jsonl", np.random.default_rng(0)
    longest = size.tokens - 3  # the prompt and two ends of turn make up the rest
    lengths = np.geomspace(size.tokens // 64, longest, case.steps * case.batch_size).astype(int)
    texts = (bytes(random.integers(97, 123, length, dtype=np.uint8)).decode() for length in lengths)
    data.write_text("".join(json.dumps({"prompt": "?", "answer": text}) + "\n" for text in texts))
    taps = size.drafter.target_layer_ids
    config = TrainConfig(
        target=folder,
        data=data,
        out=folder,
        steps=case.steps,
        batch_size=case.batch_size,
        target_devices=[str(target.device)] * case.threads[0],
        drafter_devices=[str(DEVICE)] * case.threads[1],
        dtype="bfloat16",
        learning_rate=1e-5,
        max_length=size.tokens,
        anchors=size.anchors,
        block_size=size.drafter.block_size,
        taps=taps if max(taps) < len(target.layers) - 1 else range(len(taps)),
        allow_slow_kernels=True,
    )
    hardware = choose_hardware(config, info := TargetInfo(folder))
    samples = tokenize_to_store(Source(data), info, hardware.max_length)
    return dataclasses.replace(
        make_plan(config, info, hardware, samples),
        drafter=dataclasses.replace(size.drafter, target_layer_ids=tuple(config.taps)),
    )


class _Guard:
    """What every compiled call runs inside."""

    def __init__(self) -> None:
        self.lock: Any = contextlib.nullcontext()
        self._compile = torch.compile
        self._compiled: dict[str, Any] = {}  # a case's second pipeline reuses the first's

    def compile(self, function: Any, **options: Any) -> Callable[..., Any]:
        compiled = self._compiled.setdefault(
            function.__qualname__, self._compile(function, **options)
        )

        def call(*args: Any, **kwargs: Any) -> Any:
            with self.lock:
                return compiled(*args, **kwargs)

        return call


def _warm_pipeline(plan: Plan, target: Target, guard: _Guard) -> Pipeline:
    with (
        mock.patch.object(torch, "compile", guard.compile),
        mock.patch("dflash_reference._training.pipeline.initial_weights", random_weights),
    ):
        pipeline = Pipeline(
            plan, live_sources(plan, {target.device: target}), target.embed_and_head
        )
    with pipeline.settings():
        for worker in pipeline.target_workers + pipeline.drafter_workers:
            worker.warm_up()
            worker.warm_up = lambda: None
    return pipeline


def _once(work: Callable[[], object]) -> float:
    return seconds_per_call(work, calls=1, warm_ups=0)


def _time_in_one_thread(plan: Plan, pipeline: Pipeline) -> tuple[float, float, float]:
    """The target alone, the drafter alone, and both by turns."""
    (producer,), (consumer,) = pipeline.target_workers, pipeline.drafter_workers
    cores = torch.get_num_threads()
    passes = {position: each for _, each in target_passes(plan) for position in each}
    ready: dict[int, QueueItem] = {}

    def take_or_make(position: int) -> QueueItem:
        if position not in ready:
            ready.update(zip(passes[position], producer.deliver(passes[position]), strict=True))
        return ready[position]

    def produce() -> None:
        ready.clear()
        for position in passes:
            take_or_make(position)

    def take_with_all_cores(position: int) -> QueueItem:
        """One thread has them all. Compiled code must not see that, or it compiles again."""
        share = torch.get_num_threads()
        torch.set_num_threads(cores if plan.target_devices[0].type == "cpu" else share)
        delivery = take_or_make(position)
        torch.set_num_threads(share)
        return delivery

    def consume() -> None:
        for step in range(plan.schedule.steps):
            consumer.step(step, take_with_all_cores, Event(DEVICE))

    with pipeline.settings():
        _once(produce)  # pins host memory, which later passes reuse
        target, drafter = _once(produce), _once(consume)
        ready.clear()
        return target, drafter, _once(consume)


def _compare(case: _Case, target: Target, folder: Path) -> None:
    plan, guard = _plan(case, target, folder), _Guard()
    single = dataclasses.replace(
        plan, target_devices=plan.target_devices[:1], drafter_devices=plan.drafter_devices[:1]
    )
    pipeline = _warm_pipeline(single, target, guard)
    *stages, serial = _time_in_one_thread(single, pipeline)
    allowed = sum(stages) if ON_GPU and target.device == DEVICE else max(stages)
    for threads in dict.fromkeys([(1, 1), case.threads]):
        guard.lock = contextlib.nullcontext()
        if threads != (1, 1):
            pipeline = _warm_pipeline(plan, target, guard)
        run = functools.partial(pipeline.run, lambda _: None)
        threaded, peak = _once(run), peak_gib()
        guard.lock = threading.Lock()
        print_row(
            case.name,
            "{} and {}".format(*threads),
            *(f"{seconds:.2f}" for seconds in (*stages, threaded)),
            *(f"{allowed / threaded:.1%}", f"{serial:.2f}", f"{_once(run):.2f}", f"{peak:.1f}"),
        )
