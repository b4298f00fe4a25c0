"""Plain decoding of several prompts at once: token ids in, token ids out."""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from .._target import Target


class Completion(NamedTuple):
    ids: list[int]  # without the stop token
    is_cut: bool  # the limit came before a stop token


class Sampler:
    """Draws each row's tokens from a seed of its own, so that the batch has no say in them."""

    def __init__(
        self, seeds: Sequence[int], temperature: float, top_p: float = 1.0, top_k: int | None = None
    ) -> None:
        self._streams = list(map(random.Random, seeds))
        self._temperature = temperature
        self._filters: list[Any] = [transformers.TopKLogitsWarper(top_k)] if top_k else []
        if top_p < 1:
            self._filters.append(transformers.TopPLogitsWarper(top_p))

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        """Return scores whose argmax is the drawn token."""
        logits = (scores.double() - scores.amax(-1, keepdim=True)) / self._temperature
        for keep_likeliest in self._filters:
            logits = keep_likeliest(ids, logits)
        sums = logits.softmax(-1).cumsum(-1)
        draws = sums.new_tensor([[stream.random()] for stream in self._streams])
        tokens = torch.searchsorted(sums, draws * sums[:, -1:], right=True)
        return torch.zeros_like(scores).scatter_(1, tokens, 1.0)


def complete(
    target: Target,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    sampler: Sampler | None = None,
) -> list[Completion]:
    """One left-padded batch, which is greedy unless there is a `sampler`."""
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
            logits_processor=transformers.LogitsProcessorList([sampler] if sampler else []),
            eos_token_id=sorted(stop_tokens) or None,
            pad_token_id=pad,
        )
    finally:
        model.generation_config = own_config
    return [_up_to_stop(row, stop_tokens) for row in output[:, width:].tolist()]


def _up_to_stop(ids: list[int], stop_tokens: set[int]) -> Completion:
    end = next((place for place, token in enumerate(ids) if token in stop_tokens), None)
    return Completion(ids[:end], is_cut=end is None)
