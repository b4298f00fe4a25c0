"""The drafter's step against a plain one, and the optimizer."""

import functools
from collections.abc import Callable

import torch
from common import DEVICE, SIZE, free_memory, peak_gib, seconds_per_call
from drafter_steps import DECAY, OurStep, PlainStep, Step
from table import print_head, print_row

from dflash_reference._base.devices import has_fp8
from dflash_reference._concurrency.compiling import compiler_settings
from dflash_reference._drafters.architectures import build_drafter
from dflash_reference._drafters.masks import Blocks, visible_keys
from dflash_reference._settings.recipes import RECIPES
from dflash_reference._training.optimizer import ShardedOptimizer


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


def compare_steps(ceiling: float) -> None:
    ours = functools.partial(OurStep, SIZE, loss_decay=DECAY, fp8="off")
    half = RECIPES[DEVICE.type].chunk_slots // 2
    settings = {
        "Ours": ours,
        f"`--chunk-slots {half}`": functools.partial(ours, chunk_slots=half),
        "`--position-weights dpace`": functools.partial(
            ours, loss_decay=None, position_weights="dpace"
        ),
    }
    if has_fp8(DEVICE):
        settings |= {
            f"`--fp8 {each}`": functools.partial(ours, fp8=each) for each in ("head", "all")
        }
    flops = useful_flops()
    print_head(
        f"Drafter step: {flops / 1e12:.0f} TFLOP of useful work",
        *("Step", "Seconds", "Over Plain", "Share of bf16 rate", "Peak GiB"),
        "Gradient's distance from Plain",
    )
    plain_seconds, _, plain = first = _measure(lambda: PlainStep(SIZE))

    def report(name: str, seconds: float, peak: float, gradient: torch.Tensor | None) -> None:
        distance = "" if gradient is None else f"{(gradient - plain).norm() / plain.norm():.3f}"
        ratio, share = f"{plain_seconds / seconds:.2f}", f"{flops / seconds / ceiling:.1%}"
        print_row(name, f"{seconds:.3f}", ratio, share, f"{peak:.1f}", distance)

    report("Plain", *first)
    with compiler_settings(threads=1):
        for name, make in settings.items():
            report(name, *_measure(make))
        free_memory()
        _measure_optimizer(ours())


def _measure(make: Callable[[], Step]) -> tuple[float, float, torch.Tensor | None]:
    free_memory()
    step = make()
    seconds, peak, gradient = seconds_per_call(step), peak_gib(), step.gradient()
    return seconds, peak, None if gradient is None else gradient.float().cpu()


def _measure_optimizer(step: OurStep) -> None:
    optimizer = ShardedOptimizer(
        [step.replica], {name: weight.detach() for name, weight in step.replica.weights.items()}
    )

    def update() -> None:
        step.replica.loss_weight.fill_(1)
        optimizer.step(0, learning_rate=1e-5)

    seconds_per_call(lambda: (step(), update()), calls=1, warm_ups=1)
    peak = peak_gib()
    seconds = seconds_per_call(update)
    print(f"\nOptimizer, all on one card: {seconds:.3f} s; with it, {peak:.1f} GiB.")
