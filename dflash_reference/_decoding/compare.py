"""Speculative against plain decoding, on the same prompts."""

import time
from collections.abc import Callable

from .._base.metrics import Answer, Decoded, Evaluation
from .speculator import Speculator


def compare(
    speculator: Speculator,
    prompts: list[list[int]],
    max_new_tokens: int,
    on_prompt: Callable[[int, int], None] | None,
) -> tuple[Evaluation, Decoded]:
    # The first calls choose kernels and capture CUDA graphs, which belongs in neither time.
    list(speculator.speculate(prompts[0], min(max_new_tokens, 20)))
    speculator.decode_plainly(prompts[0], 2)

    answers = []
    plain_tokens = identical = 0
    seconds = plain_seconds = 0.0
    for prompt in prompts:
        start = time.perf_counter()
        answers.append(Answer(prompt, list(speculator.speculate(prompt, max_new_tokens))))
        middle = time.perf_counter()
        plain = speculator.decode_plainly(prompt, max_new_tokens)
        plain_seconds += time.perf_counter() - middle
        seconds += middle - start

        plain_tokens += len(plain)
        identical += answers[-1].tokens == plain
        if on_prompt:
            on_prompt(len(answers), len(prompts))
    decoded = Decoded(speculator.block_size, "the prompts given to eval", answers)
    evaluation = Evaluation(
        acceptance_length=decoded.acceptance_length,
        speedup=(decoded.new_tokens / seconds) / (plain_tokens / plain_seconds),
        identical=None if speculator.sampler.temperature else identical / len(prompts),
        prompts=len(prompts),
        new_tokens=decoded.new_tokens,
        verification_passes=decoded.passes,
        acceptance_by_position=decoded.acceptance_by_position,
    )
    return evaluation, decoded
