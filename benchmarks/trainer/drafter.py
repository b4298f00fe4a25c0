"""The drafter's step against its baselines, the optimizer, and CUDA graphs."""

import contextvars
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from common import (
    SIZE,
    SMALL,
    free_memory,
    host_share,
    peak_gib,
    seconds_per_call,
)
from drafter_steps import OurStep, PlainStep, SpecForgeStep, Step
from table import print_head, print_row

from dflash_reference._concurrency.compiling import compiler_settings
from dflash_reference._drafters.architectures import build_drafter
from dflash_reference._drafters.masks import Blocks, visible_keys
from dflash_reference._settings.recipes import RECIPES
from dflash_reference._training.optimizer import ShardedOptimizer

_CHUNK = RECIPES["cuda"].chunk_slots


def useful_flops() -> float:
    """Forward and backward products of every slot. Frozen weights and the taps need no gradient."""
    config = SIZE.drafter
    drafter = build_drafter(config)
    layer = sum(weight.numel() for weight in drafter.layers[0].parameters())
    keys_values = 2 * drafter.layers[0].self_attn.k_proj.weight.numel()
    anchors = torch.linspace(0, SIZE.tokens - 2, SIZE.anchors).long()
    blocks, pairs = Blocks(anchors, torch.zeros_like(anchors), anchors), 0
    for window in config.windows:
        seen = visible_keys(blocks, config.block_size, SIZE.tokens, window)
        pairs += int(
            (seen.context_end - seen.context_start + seen.block_end - seen.block_start).sum()
        )
    depth, head = len(config.windows), config.vocab_size * config.hidden_size
    return (
        SIZE.anchors * config.block_size * (6 * depth * layer + 4 * head)
        + SIZE.tokens * (6 * depth * keys_values + 4 * drafter.fc.weight.numel())
        + 12 * pairs * config.num_attention_heads * config.head_dim
    )


def compare_steps(ceiling: float, specforge: Path | None) -> None:
    baselines: dict[str, Callable[[], Step]] = {"Plain": lambda: PlainStep(SIZE)}
    if specforge:
        baselines["SpecForge"] = lambda: SpecForgeStep(SIZE, specforge)
    ours = functools.partial(OurStep, SIZE, chunk_slots=_CHUNK)
    settings = {
        "Ours": ours,
        f"`--chunk-slots {_CHUNK // 2}`": functools.partial(ours, chunk_slots=_CHUNK // 2),
        "`--position-weights dpace`": functools.partial(ours, decay=None),
        "`--fp8 head`": functools.partial(ours, fp8="head"),
        "`--fp8 all`": functools.partial(ours, fp8="all"),
    }
    flops = useful_flops()
    print_head(
        f"Drafter step: {flops / 1e12:.0f} TFLOP of useful work",
        *("Step", "Seconds", *(f"Over {name}" for name in baselines)),
        *("Share of bf16 rate", "Peak GiB", "Gradient's distance from Plain"),
    )
    results = {name: _measure(make) for name, make in baselines.items()}
    for name in {**baselines, **settings}:
        if name in settings:
            with compiler_settings(threads=1):
                results[name] = _measure(settings[name])
        (seconds, peak, gradient), plain = results[name], results["Plain"][2]
        distance = "" if gradient is None else f"{(gradient - plain).norm() / plain.norm():.3f}"
        ratios = (f"{results[baseline][0] / seconds:.2f}" for baseline in baselines)
        share = f"{flops / seconds / ceiling:.1%}"
        print_row(name, f"{seconds:.3f}", *ratios, share, f"{peak:.1f}", distance)
    with compiler_settings(threads=1):
        free_memory()
        _measure_host_and_optimizer(ours())


def _measure(make: Callable[[], Step]) -> tuple[float, float, torch.Tensor | None]:
    free_memory()
    step = make()
    seconds, peak, gradient = seconds_per_call(step), peak_gib(), step.gradient()
    return seconds, peak, None if gradient is None else gradient.float().cpu()


def _measure_host_and_optimizer(step: OurStep) -> None:
    print(f"\nHost's share of a step's time: {host_share(step):.0%}.")
    optimizer = ShardedOptimizer(
        [step.replica], {name: weight.detach() for name, weight in step.replica.weights.items()}
    )

    def update() -> None:
        step.replica.loss_weight.fill_(1)
        optimizer.step(0, learning_rate=1e-5)

    seconds_per_call(lambda: (step(), update()), calls=1, warm_ups=1)
    peak = peak_gib()
    print(f"Optimizer, all on one card: {seconds_per_call(update):.3f} s; with it, {peak:.1f} GiB.")


def compare_cuda_graphs() -> None:
    print_head("CUDA graphs", "Size", "Threads", "Without, ms", "With, ms", "Speed-up")
    cases = [("Small", SMALL, 1, 50), ("Small", SMALL, 3, 50), ("Reference", SIZE, 1, 4)]
    for name, size, threads, calls in cases:
        seconds = []
        for graphs in (False, True):
            free_memory()
            with compiler_settings(threads):
                first = OurStep(size, _CHUNK, cuda_graphs=graphs)
                others = [
                    OurStep(size, _CHUNK, functions=first.functions) for _ in range(threads - 1)
                ]
                seconds.append(_time_in_threads([first, *others], calls))
            del first, others
        times = (f"{1000 * each:.1f}" for each in seconds)
        print_row(name, threads, *times, f"{seconds[0] / seconds[1]:.2f}")


def _time_in_threads(steps: list[OurStep], calls: int) -> float:
    """Seconds per step. Each keeps its thread, which the graphs that it records belong to."""
    pools = [ThreadPoolExecutor(1) for _ in steps]

    def run_each(times: int) -> None:
        running = [
            pool.submit(contextvars.copy_context().run, lambda s=step: [s() for _ in range(times)])
            for pool, step in zip(pools, steps, strict=True)
        ]
        for future in running:
            future.result()

    run_each(3)
    seconds = seconds_per_call(lambda: run_each(calls), calls=1, warm_ups=0)
    for pool in pools:
        pool.shutdown()
    return seconds / calls / len(steps)
