"""Speculative against plain decoding, on the same prompts."""

import time
from collections.abc import Callable

from .._metrics import Evaluation
from .speculator import Speculator


def compare(
    speculator: Speculator,
    prompts: list[list[int]],
    max_new_tokens: int,
    on_prompt: Callable[[int, int], None] | None,
) -> Evaluation:
    # The first calls choose and compile kernels, which belongs in neither time.
    warm_up = min(max_new_tokens, 20)
    list(speculator.speculate(prompts[0], warm_up))
    speculator.decode_plainly(prompts[0], 2)

    new_tokens = plain_tokens = passes = identical = 0
    seconds = plain_seconds = 0.0
    for done, prompt in enumerate(prompts, start=1):
        start = time.perf_counter()
        rounds = list(speculator.speculate(prompt, max_new_tokens))
        middle = time.perf_counter()
        plain = speculator.decode_plainly(prompt, max_new_tokens)
        plain_seconds += time.perf_counter() - middle
        seconds += middle - start

        output = [token for tokens in rounds for token in tokens]
        new_tokens += len(output)
        plain_tokens += len(plain)
        passes += len(rounds) - 1
        identical += output == plain
        if on_prompt:
            on_prompt(done, len(prompts))
    return Evaluation(
        # Each prompt's first token comes from the prefill, and is no credit to the drafter.
        acceptance_length=(new_tokens - len(prompts)) / passes if passes else 1.0,
        speedup=(new_tokens / seconds) / (plain_tokens / plain_seconds),
        identical=identical / len(prompts),
        prompts=len(prompts),
        new_tokens=new_tokens,
        verification_passes=passes,
    )
