"""The whole pipeline, against its stages' own times, one thread, and one lock."""

import contextlib
import dataclasses
import functools
import json
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers
from common import (
    DEVICE,
    ON_GPU,
    SIZE,
    as_target,
    free_memory,
    hybrid_target,
    peak_gib,
    print_head,
    print_row,
    random_weights,
    seconds_per_call,
)

from dflash_reference import TrainConfig
from dflash_reference._data.readers import read_conversations
from dflash_reference._runtime.streams import Mark
from dflash_reference._target import Target
from dflash_reference._training import pipeline as pipeline_module
from dflash_reference._training.plan import Plan, make_plan
from dflash_reference._training.target_worker import Delivery, target_passes

_STEPS, _BATCH = 8, 2


def compare_pipelines(folder: Path) -> None:
    print_head(
        f"Pipeline: {_STEPS} steps of {_BATCH} samples, with filling and draining. Seconds",
        *("Target", "Target alone", "Drafter alone", "Threads", "Share of what they allow"),
        *("One thread", "One lock", "Peak GiB"),
    )
    for name, make in {
        "Qwen3.6-27B's shape, same card": hybrid_target,
        "Thin, on the CPU": _thin_target,
    }.items():
        free_memory()
        _compare(name, make(folder), folder)


def _thin_target(folder: Path) -> Target:
    """A second device to overlap with. It has the real width and taps, and almost nothing else."""
    config = transformers.Qwen3Config(
        vocab_size=SIZE.drafter.vocab_size,
        hidden_size=SIZE.drafter.hidden_size,
        intermediate_size=64,
        num_hidden_layers=len(SIZE.drafter.target_layer_ids) + 1,
        num_attention_heads=1,
        num_key_value_heads=1,
        head_dim=16,
        tie_word_embeddings=True,
    )
    with DEVICE:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return as_target(model.cpu(), folder)


def _plan(target: Target, folder: Path) -> Plan:
    """Lengths are spread evenly on a log scale, from a 64th of the longest."""
    data, random = folder / "data.jsonl", np.random.default_rng(0)
    lengths = np.geomspace(SIZE.tokens // 64, SIZE.tokens, _STEPS * _BATCH).astype(int)
    answers = (
        bytes(random.integers(97, 123, length, dtype=np.uint8)).decode() for length in lengths
    )
    data.write_text("".join(json.dumps({"prompt": "?", "answer": text}) + "\n" for text in answers))
    drafter, deep = SIZE.drafter, len(target.layers) == SIZE.drafter.num_target_layers
    config = TrainConfig(
        target=folder,
        data=data,
        out=folder,
        steps=_STEPS,
        batch_size=_BATCH,
        target_devices=[str(target.device)],
        drafter_devices=[str(DEVICE)],
        dtype="bfloat16",
        learning_rate=1e-5,
        max_length=SIZE.tokens,
        anchors=SIZE.anchors,
        block_size=drafter.block_size,
        taps=drafter.target_layer_ids if deep else range(len(drafter.target_layer_ids)),
        allow_slow_kernels=True,
    )
    plan = make_plan(config, read_conversations(data, need_answers=True))
    drafter = dataclasses.replace(drafter, target_layer_ids=plan.drafter.target_layer_ids)
    return dataclasses.replace(plan, drafter=drafter)


def _compare(name: str, target: Target, folder: Path) -> None:
    plan, guard = _plan(target, folder), [contextlib.nullcontext()]
    compile_plainly = torch.compile

    def compile_guarded(function: Any, **options: Any) -> Callable[..., Any]:
        compiled = compile_plainly(function, **options)

        def call(*args: Any, **kwargs: Any) -> Any:
            with guard[0]:
                return compiled(*args, **kwargs)

        return call

    with (
        mock.patch.object(torch, "compile", compile_guarded),
        mock.patch.object(pipeline_module, "initial_weights", random_weights),
    ):
        pipeline = pipeline_module.Pipeline(plan, {target.device: target})
    (producer,), (consumer,) = pipeline.target_workers, pipeline.drafter_workers
    passes = {position: each for _, each in target_passes(plan) for position in each}
    ready: dict[int, Delivery] = {}

    def target_alone() -> None:
        for positions in dict.fromkeys(passes.values()):
            producer.deliver(positions)

    def take_or_make(position: int) -> Delivery:
        if position not in ready:
            ready.update(zip(passes[position], producer.deliver(passes[position]), strict=True))
        return ready[position]

    def drafter_alone() -> None:
        for step in range(_STEPS):
            consumer.step(step, take_or_make, Mark(DEVICE))

    def once(work: Callable[[], object]) -> float:
        return seconds_per_call(work, calls=1, warm_ups=0)

    with pipeline.settings():
        for worker in (producer, consumer):
            worker.warm_up()
            worker.warm_up = lambda: None
        for position in passes:  # pins host memory, which later passes reuse
            take_or_make(position)
        drafter_seconds = once(drafter_alone)
        ready.clear()
        target_seconds, serial = once(target_alone), once(drafter_alone)
        ready.clear()
    threaded, peak = once(functools.partial(pipeline.run, lambda _: None)), peak_gib()
    guard[0] = threading.Lock()
    locked = once(functools.partial(pipeline.run, lambda _: None))
    allowed = (sum if ON_GPU and target.device == DEVICE else max)(
        [target_seconds, drafter_seconds]
    )
    print_row(
        name,
        *(f"{seconds:.2f}" for seconds in (target_seconds, drafter_seconds, threaded)),
        *(f"{allowed / threaded:.1%}", f"{serial:.2f}", f"{locked:.2f}", f"{peak:.1f}"),
    )
