"""Generation without a drafter: by our loop, or in padded batches by transformers'."""

import functools
import random
from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch import Tensor

from .._base.heartbeat import beat
from .._target.model import Target
from .padded_batch import Choose, generate_padded
from .probes import pads_exactly
from .sampler import Sampler
from .target_runner import DynamicRunner, TargetRunner


def decode_prompt(
    runner: TargetRunner, choose: Choose, prompt: list[int], limit: int, stop_tokens: set[int]
) -> list[int]:
    """Decode at most `limit` tokens after one prompt, through the first stop token."""
    logits, tokens = runner.start(prompt, with_taps=False).logits, list[int]()
    while True:
        tokens += (token := choose(logits)).tolist()
        if tokens[-1] in stop_tokens or len(tokens) >= limit:
            return tokens
        beat()
        logits = runner.step(token)


def through_stop(tokens: Sequence[int], stop_tokens: Collection[int]) -> list[int]:
    """Cut off what follows the first stop token."""
    ends = (place + 1 for place, token in enumerate(tokens) if token in stop_tokens)
    return list(tokens[: next(ends, None)])


class Completion(NamedTuple):
    ids: list[int]  # without the stop token
    stop: int | None  # None if the limit came first


def complete(
    target: Target,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    sampler: Sampler | None = None,
    seeds: Sequence[int] = (),
) -> list[Completion]:
    """Answer a batch. Each row samples from its own seed, whatever the batch."""
    streams, stop_tokens = list(map(random.Random, seeds)), target.stop_tokens

    def choose(streams: list[random.Random], logits: Tensor) -> Tensor:
        if not (sampler and sampler.temperature):
            return logits.argmax(-1)
        return sampler.sample_at(logits, [stream.random() for stream in streams])

    # In a batch, the longest row would switch the RoPE of all.
    switch, longest = target.info.rope_switch, max(map(len, prompts)) + max_new_tokens
    if (switch is None or longest <= switch) and pads_exactly(target):
        pick = functools.partial(choose, streams)
        rows = generate_padded(target, prompts, pick, max_new_tokens, stop_tokens)
    else:
        runner, rows = DynamicRunner(target, ()), []
        for row, prompt in enumerate(prompts):
            pick = functools.partial(choose, streams[row : row + 1])
            rows.append(decode_prompt(runner, pick, list(prompt), max_new_tokens, stop_tokens))
    rows = [through_stop(row, stop_tokens) for row in rows]
    return [
        Completion(row[:-1], row[-1]) if row[-1] in stop_tokens else Completion(row, None)
        for row in rows
    ]
