"""Generation without a drafter: by our loop, or in padded batches by transformers'."""

import random
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch
import transformers
from torch import Tensor

from .._base.heartbeat import beat
from .._target.model import Target
from .sampler import Sampler
from .target_runner import TargetRunner


def decode(
    logits: Tensor,
    step: Callable[[Tensor], Tensor],
    sampler: Sampler,
    max_new_tokens: int,
    stop_tokens: Collection[int],
) -> list[list[int]]:
    """Decode from the prefill's logits, [rows, vocabulary], until every row has a stop token.

    `step` appends one token to each row, and returns the next logits.
    """
    columns: list[list[int]] = []
    unfinished = set(range(len(logits)))
    while True:
        tokens = sampler.sample(logits)
        columns.append(tokens.tolist())
        unfinished = {row for row in unfinished if columns[-1][row] not in stop_tokens}
        if not unfinished or len(columns) >= max_new_tokens:
            return [through_stop(row, stop_tokens) for row in zip(*columns, strict=True)]
        beat()
        logits = step(tokens)


def decode_prompt(
    runner: TargetRunner, sampler: Sampler, prompt: list[int], limit: int, stop_tokens: set[int]
) -> list[int]:
    """Decode at most `limit` tokens after one prompt."""
    logits = runner.start(prompt, with_taps=False).logits
    return decode(logits, runner.step, sampler, limit, stop_tokens)[0]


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
    """Answer one left-padded batch. Each row samples from its own seed, whatever the batch."""
    streams = list(map(random.Random, seeds))

    def only_the_sampled(_ids: Tensor, scores: Tensor) -> Tensor:
        if not (sampler and sampler.temperature):
            return scores
        tokens = sampler.sample_at(scores, [stream.random() for stream in streams])
        return torch.zeros_like(scores).scatter_(1, tokens[:, None], 1.0)

    model, stop_tokens, width = target.model, target.stop_tokens, max(map(len, prompts))
    pad = min(stop_tokens, default=0)
    ids = [[pad] * (width - len(prompt)) + list(prompt) for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    # `generate` takes all that it is not given from the model: penalties, beams, banned tokens.
    own_config, model.generation_config = model.generation_config, transformers.GenerationConfig()
    try:
        output = model.generate(
            torch.tensor(ids, device=target.device),
            attention_mask=torch.tensor(mask, device=target.device),
            max_new_tokens=max_new_tokens,
            do_sample=False,
            use_cache=True,
            logits_processor=transformers.LogitsProcessorList([only_the_sampled]),
            eos_token_id=sorted(stop_tokens) or None,
            pad_token_id=pad,
        )
    finally:
        model.generation_config = own_config
    rows = [through_stop(row, stop_tokens) for row in output[:, width:].tolist()]
    return [
        Completion(row[:-1], row[-1]) if row[-1] in stop_tokens else Completion(row, None)
        for row in rows
    ]
