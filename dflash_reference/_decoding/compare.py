"""Speculative against plain decoding, on the same prompts."""

import time
from collections.abc import Callable

from .._metrics import Evaluation
from .choosing import Greedy
from .speculator import Speculator
from .trial import Answer, Trial


def compare(
    speculator: Speculator,
    prompts: list[list[int]],
    max_new_tokens: int,
    on_prompt: Callable[[int, int], None] | None,
) -> tuple[Evaluation, Trial]:
    # The first calls choose kernels and record graphs, which belongs in neither time.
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
    trial = Trial(speculator.block_size, "the prompts given to eval", answers)
    evaluation = Evaluation(
        acceptance_length=trial.acceptance_length,
        speedup=(trial.new_tokens / seconds) / (plain_tokens / plain_seconds),
        identical=identical / len(prompts) if isinstance(speculator.chooser, Greedy) else None,
        prompts=len(prompts),
        new_tokens=trial.new_tokens,
        verification_passes=trial.passes,
        acceptance_by_position=trial.acceptance_by_position,
    )
    return evaluation, trial
