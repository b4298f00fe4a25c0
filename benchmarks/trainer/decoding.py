"""What one round of drafting and verifying costs, in plain decoding steps.

    python benchmarks/trainer/decoding.py

prints the hybrid target's ratios, and the kernels of its plain step and of its round.
"""

import dataclasses
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import common
import torch
import transformers
from common import DEVICE, ON_GPU
from table import print_head, print_row
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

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
_LISTED_KERNELS = 20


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


def hybrid_ratios(folder: Path, list_kernels: bool = False) -> tuple[float, float]:
    """Return a plain step over the time to read the weights, and a round over a plain step.

    The target has Qwen3.6-27B's shape, and all of its 54 GB of weights.
    """
    shape = dataclasses.replace(common.SIZE.drafter, block_size=_SHAPE.block_size)
    config = transformers.Qwen3_5TextConfig(
        vocab_size=shape.vocab_size,
        hidden_size=shape.hidden_size,
        intermediate_size=shape.intermediate_size,
        num_hidden_layers=shape.num_target_layers,  # of which every fourth has full attention
        **common.SIZE.target_attention,
    )
    target = common.as_target(common.random_model(config), folder)
    speculator = Speculator(target, build_drafter(shape, common.random_weights(shape)))
    speculator._stop_tokens = set()
    prompt = torch.randint(shape.vocab_size, (_CONTEXTS[0],)).tolist()
    (step, round_), reading = _time_both(speculator, prompt), _reading_seconds(target)
    if list_kernels:
        print(f"Reading the weights takes {reading * 1e3:.2f} ms.")
        _print_kernels(f"A plain step of {step * 1e3:.2f} ms", _plain_steps(speculator, prompt))
        _print_kernels(f"A round of {round_ * 1e3:.2f} ms", speculator.speculate(prompt, 10**6))
    return step / reading, round_ / step


def _reading_seconds(target: Target) -> float:
    """The time for all weights but the embedding, at the bandwidth of a large copy."""
    frozen = target.embed_and_head
    size = sum(weight.nbytes for weight in target.model.parameters()) - frozen.embedding.nbytes
    spare = torch.empty_like(frozen.head)
    return common.seconds_per_call(lambda: spare.copy_(frozen.head)) * size / (2 * spare.nbytes)


def _print_kernels(title: str, steps: Iterator[list[int]]) -> None:
    """List the kernels of one of `steps` by total time. Without a GPU, operators stand in."""
    for _ in range(1 + _WARM_UPS):
        next(steps)
    common.synchronize()
    with profile(activities=[ProfilerActivity.CUDA if ON_GPU else ProfilerActivity.CPU]) as trace:
        next(steps)
        common.synchronize()
    kernels = [
        (each.self_device_time_total if ON_GPU else each.self_cpu_time_total, each.count, each.key)
        for each in trace.key_averages()
        if each.device_type == (DeviceType.CUDA if ON_GPU else DeviceType.CPU)
    ]
    busy, calls = (sum(kernel[column] for kernel in kernels) for column in (0, 1))
    print_head(f"{title}: {calls} kernels run for {busy / 1e3:.2f} ms", "ms", "Calls", "Kernel")
    for microseconds, count, name in sorted(kernels, reverse=True)[:_LISTED_KERNELS]:
        print_row(f"{microseconds / 1e3:.3f}", count, name[:100])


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


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        ratios = hybrid_ratios(Path(scratch), list_kernels=True)
    print("\nA plain step takes {:.2f} readings, and a round {:.2f} plain steps.".format(*ratios))
