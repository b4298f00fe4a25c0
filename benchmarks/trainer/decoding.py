"""What one round of drafting and verifying costs, in plain decoding steps."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import common
import torch
import transformers
from common import DEVICE, ON_GPU
from table import print_head, print_row

from dflash_reference._decoding.sampler import Sampler
from dflash_reference._decoding.speculator import Speculator
from dflash_reference._drafters.architectures import build_drafter
from dflash_reference._drafters.config import FULL
from dflash_reference._target.model import Target

# Qwen3-8B, and a drafter like z-lab's for it.
_QWEN3_8B = dataclasses.replace(
    common.REFERENCE.drafter,
    hidden_size=4096,
    intermediate_size=12288,
    vocab_size=151936,
    block_size=16,
    layer_types=(FULL,) * 5,
    target_layer_ids=(1, 9, 17, 25, 33),
    num_target_layers=36,
)
_SHAPE = _QWEN3_8B if ON_GPU else common.TOY.drafter
_CONTEXTS, _ROUNDS = ((600, 6000), 20) if ON_GPU else ((20, 40), 1)
_WARM_UPS = 4 if ON_GPU else 1


def compare_decoding(folder: Path) -> None:
    """The weights are random, so drafts are rejected, and every round ends in a rollback."""
    target = _dense_target(folder)
    drafter = build_drafter(_SHAPE, common.random_weights(_SHAPE))
    generator = torch.Generator(DEVICE).manual_seed(0)
    samplers: dict[str, Sampler] = {
        "Greedy": Sampler(),
        "Sampling": Sampler(1.0, None, None, generator),
        "Top-k and top-p": Sampler(0.6, 0.95, 20, generator),
    }
    print_head(
        f"Decoding at block size {_SHAPE.block_size}",
        *("CUDA graphs", "Choice", "Prompt tokens", "Plain step, ms", "Round, ms", "Ratio"),
    )
    cases = [(name, _CONTEXTS[0]) for name in samplers] + [("Greedy", _CONTEXTS[-1])]
    for graphs in (True, False):
        speculator = Speculator(target, drafter, graphs=graphs)
        speculator._stop_tokens = set()
        for name, context in cases if graphs else cases[:1]:
            speculator.sampler = samplers[name]
            prompt = torch.randint(_SHAPE.vocab_size, (context,)).tolist()
            step, round_ = _time_both(speculator, prompt)
            cells = f"{step * 1e3:.2f}", f"{round_ * 1e3:.2f}", f"{round_ / step:.2f}"
            print_row("on" if graphs else "off", name, context, *cells)


def _time_both(speculator: Speculator, prompt: list[int]) -> tuple[float, float]:
    """By turns, since a launch-bound time follows the host's load."""
    steps, rounds = [], []
    for _ in range(3):
        steps.append(_median_seconds(_plain_steps(speculator, prompt).__next__))
        rounds.append(_median_seconds(speculator.speculate(prompt, 10**6).__next__))
    return statistics.median(steps), statistics.median(rounds)


def _plain_steps(speculator: Speculator, prompt: list[int]) -> Iterator[list[int]]:
    runner, sampler = speculator._target_runner, speculator.sampler
    logits = runner.start(prompt, with_taps=False).logits
    while True:
        yield (token := sampler.sample(logits)).tolist()
        logits = runner.step(token)


def _median_seconds(advance: Callable[[], object]) -> float:
    """Each call ends by reading its tokens from the device."""
    seconds = []
    for _ in range(_WARM_UPS + _ROUNDS):
        start = time.perf_counter()
        advance()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[_WARM_UPS:])


def _dense_target(folder: Path) -> Target:
    same = ("hidden_size", "vocab_size", "intermediate_size", "head_dim")
    same += ("num_attention_heads", "num_key_value_heads")
    config = transformers.Qwen3Config(
        **{name: getattr(_SHAPE, name) for name in same}, num_hidden_layers=_SHAPE.num_target_layers
    )
    return common.as_target(common.random_model(config), folder)
