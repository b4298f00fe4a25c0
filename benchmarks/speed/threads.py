"""What the pipeline's threads ask of the interpreter, and what they lose to it."""

import contextlib
import dataclasses
import importlib.util
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from common import DEVICE, ON_GPU, REFERENCE, SMALL, THIN, TOY, hybrid_target, qwen3_target
from pipeline import OneThread, time_run, warm_pipeline
from plans import plan_for, plan_of_one_step, spread_lengths
from worker import Link

import torch_threadsafe_compile
from dflash_reference._concurrency import streams
from dflash_reference._drafters.config import DrafterConfig
from dflash_reference._drafters.cross_entropy import MOST_LOGITS

# As in recipes/qwen3.6-27b.toml.
_TARGET_THREADS, _DRAFTER_THREADS, _BATCH_SIZE = 5, 3, 12


def measure_interpreter(link: Link, folder: Path) -> None:
    """Run the reference recipe's eight threads on one card, with its depth and thin layers."""
    torch_threadsafe_compile.enable()
    link.reserve(5)
    size, full, steps = (THIN, REFERENCE, 3) if ON_GPU else (TOY, TOY, 1)
    # Thin layers would get other defaults than the recipe's.
    defaults = plan_of_one_step(full, target_devices=["cpu"] * _TARGET_THREADS)
    with _untuned_triton(), _launches_of_full_size(size.drafter, full.drafter):
        target = hybrid_target(folder, size)
        plan = plan_for(
            size,
            folder,
            [size.tokens] * _BATCH_SIZE,
            steps=steps,
            batch_size=_BATCH_SIZE,
            target_devices=[str(DEVICE)] * _TARGET_THREADS,
            drafter_devices=[str(DEVICE)] * _DRAFTER_THREADS,
            cuda_graphs=defaults.cuda_graphs,
            fp8=defaults.fp8,
            chunk_slots=defaults.recipe.chunk_slots,
        )
        # The samples need no other, which saves compiling.
        largest = dataclasses.replace(
            plan.buckets,
            context_rows=plan.buckets.context_rows[:1],
            chunk_blocks=plan.buckets.chunk_blocks[:1],
        )
        pipeline = warm_pipeline(dataclasses.replace(plan, buckets=largest), target)
        with link.alone():
            before = time.process_time()
            wall = time_run(pipeline)
            processor = time.process_time() - before
    link.record("thin step: seconds", wall / steps)
    link.record("thin step: CPU seconds", processor / steps)
    link.record("thin step: samples of a drafter thread", _BATCH_SIZE / _DRAFTER_THREADS)


def measure_small_models(link: Link, folder: Path) -> None:
    """Time two target and three drafter threads, and each stage alone on one thread."""
    torch_threadsafe_compile.enable()
    link.reserve(6)
    size, steps, batch_size = (SMALL, 50, 6) if ON_GPU else (TOY, 1, 3)
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8} if ON_GPU else {}
    target = qwen3_target(size, DEVICE, folder, **heads)
    plan = plan_for(
        size,
        folder,
        spread_lengths(size, steps * batch_size),
        steps=steps,
        batch_size=batch_size,
        target_devices=[str(DEVICE)] * 2,
        drafter_devices=[str(DEVICE)] * 3,
    )
    single = dataclasses.replace(plan, target_devices=[DEVICE], drafter_devices=[DEVICE])
    stages, threaded = OneThread(single, warm_pipeline(single, target)), warm_pipeline(plan, target)
    with link.alone():
        stages.target_alone()  # meanwhile, the kernels that the others have queued come to an end
        targets, drafters = stages.target_alone(), stages.drafter_alone()
        seconds = time_run(threaded)
    link.record("small target alone: seconds", targets)
    link.record("small drafter alone: seconds", drafters)
    link.record("small models on five threads: seconds", seconds)


@contextlib.contextmanager
def _launches_of_full_size(thin: DrafterConfig, full: DrafterConfig) -> Iterator[None]:
    """Cut the thin logits and hidden states into as many pieces as the full ones."""
    logits = MOST_LOGITS[DEVICE.type] * thin.vocab_size // full.vocab_size
    piece = streams._PIECE_BYTES * thin.hidden_size // full.hidden_size
    with (
        mock.patch.dict(MOST_LOGITS, {DEVICE.type: logits}),
        mock.patch.object(streams, "_PIECE_BYTES", piece),
    ):
        yield


def _untuned_triton() -> contextlib.AbstractContextManager[object]:
    """Take each kernel's first config: tuning takes 90 s, and does not change the host's time."""
    if not importlib.util.find_spec("triton"):
        return contextlib.nullcontext()
    return mock.patch("triton.runtime.autotuner.Autotuner._bench", return_value=[1.0] * 3)
