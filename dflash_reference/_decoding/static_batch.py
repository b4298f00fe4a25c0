"""The target's greedy answers, with the hidden states that writing them has computed anyway.

`generate` would copy its whole KV cache for every token, and run the system prompt for every row.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._target.model import HiddenStates, Target
from .generation import complete, decode
from .kv_cache import with_external_cache
from .sampler import Sampler

_MOST_ROWS = 128  # that decode together
_PREFILL_ROWS = 8  # more would be no faster, and need more padding


class AnswerWithStates(NamedTuple):
    prompt: list[int]
    ids: list[int]  # with a stop token at the end, unless it is cut
    is_cut: bool
    # A row for each token of prompt and answer. Training never reads the last, so it may be wrong.
    states: HiddenStates | None


def write_answers(
    target: Target,
    prompts: list[list[int]],
    new_tokens: int,
    taps: Sequence[int],
    on_progress: Callable[[int, int], None],
) -> list[AnswerWithStates]:
    """Answer prompts in batches of like length. Only a target with a static cache gives states."""
    by_length = torch.tensor(list(map(len, prompts))).argsort(stable=True)
    batches = by_length.tensor_split(math.ceil(len(prompts) / _MOST_ROWS))
    batcher = _StaticBatcher(target, taps) if target.has_static_cache else None
    answers: dict[int, AnswerWithStates] = {}
    for batch in map(Tensor.tolist, batches):
        on_progress(len(answers), len(prompts))
        own = [prompts[index] for index in batch]
        if batcher:
            written = batcher.answer(own, new_tokens)
        else:
            completions = complete(target, own, new_tokens)
            written = [
                AnswerWithStates(prompt, ids if stop is None else [*ids, stop], stop is None, None)
                for prompt, (ids, stop) in zip(own, completions, strict=True)
            ]
        answers.update(zip(batch, written, strict=True))
    on_progress(len(answers), len(prompts))
    return [answers[index] for index in range(len(prompts))]


class _Batch(NamedTuple):
    """A batch's KV cache and hidden states. Later tokens overwrite the padding on the right."""

    cache: Tensor  # [rows, layers, keys and values, key heads, positions, head_dim]
    states: Tensor  # [rows, positions, (taps + 1) * hidden]

    def rows(self, start: int, end: int) -> "_Batch":
        return _Batch(self.cache[start:end], self.states[start:end])


class _StaticBatcher:
    def __init__(self, target: Target, taps: Sequence[int]) -> None:
        self._target, self._taps = with_external_cache(target), taps

    @torch.no_grad()
    def answer(self, prompts: list[list[int]], new_tokens: int) -> list[AnswerWithStates]:
        frozen, stop_tokens = self._target.embed_and_head, self._target.stop_tokens
        batch, width = self._prefilled(prompts, new_tokens), frozen.head.shape[1]
        positions = torch.tensor(list(map(len, prompts)), device=self._target.device) - 1

        def step(tokens: Tensor) -> Tensor:
            positions.add_(1)
            return frozen.logits(self._advance(batch, tokens[:, None], positions[:, None])[:, 0])

        logits = frozen.logits(batch.states[torch.arange(len(prompts)), positions, -width:])
        rows, answers = decode(logits, step, Sampler().sample, new_tokens, stop_tokens), []
        for prompt, ids, states in zip(prompts, rows, batch.states.cpu(), strict=True):
            states = states[: len(prompt) + len(ids)]
            kept = HiddenStates([states[:, :-width]], [states[:, -width:]])
            answers.append(AnswerWithStates(prompt, ids, ids[-1] not in stop_tokens, kept))
        return answers

    def _prefilled(self, prompts: list[list[int]], new_tokens: int) -> _Batch:
        target = self._target
        config, layers, like = target.info.config, target.layers, target.embed_and_head.head
        rows, length = len(prompts), max(map(len, prompts)) + new_tokens
        heads, head_dim = config.num_key_value_heads, layers[0].self_attn.head_dim
        batch = _Batch(
            like.new_zeros(rows, len(layers), 2, heads, length, head_dim),
            like.new_zeros(rows, length, (len(self._taps) + 1) * config.hidden_size),
        )
        columns = zip(*prompts, strict=False)
        shared = [*(len(set(column)) > 1 for column in columns), True].index(True)
        self._prefill(batch.rows(0, 1), [prompts[0][:shared]], 0)
        batch.cache[1:, ..., :shared, :] = batch.cache[0, ..., :shared, :]
        batch.states[1:, :shared] = batch.states[0, :shared]
        for start in range(0, rows, _PREFILL_ROWS):
            end = start + _PREFILL_ROWS
            self._prefill(batch.rows(start, end), prompts[start:end], shared)
        return batch

    def _prefill(self, batch: _Batch, prompts: list[list[int]], start: int) -> None:
        end, device = max(map(len, prompts)), self._target.device
        if end == start:
            return
        padded = [prompt[start:] + [0] * (end - len(prompt)) for prompt in prompts]
        ids = torch.tensor(padded, device=device)
        self._advance(batch, ids, torch.arange(start, end, device=device).expand_as(ids))

    def _advance(self, batch: _Batch, ids: Tensor, positions: Tensor) -> Tensor:
        """Run `ids` at `positions`, both [rows, tokens], and return what the head would read."""
        length = int(positions.max()) + 1
        visible = torch.arange(length, device=ids.device) <= positions[:, None, :, None]

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            keys, values = batch.cache[:, layer, :, :, :length].unbind(1)
            index = positions[:, None, :, None].expand_as(key)
            keys.scatter_(2, index, key)
            values.scatter_(2, index, value)
            # Query heads that share a key head count as more tokens, so the cache is read once.
            grouped = query.reshape(*key.shape[:2], -1, key.shape[-1])
            mask = visible.repeat(1, 1, query.shape[1] // key.shape[1], 1)
            mixed = F.scaled_dot_product_attention(grouped, keys, values, mask, scale=scale)
            return mixed.reshape(query.shape).transpose(1, 2)  # [rows, tokens, heads, head_dim]

        hidden: Sequence[Tensor] = self._target.model.model(
            ids, position_ids=positions, use_cache=False, output_hidden_states=True, attend=attend
        ).hidden_states
        states = torch.cat([*(hidden[tap + 1] for tap in self._taps), hidden[-1]], -1)
        batch.states.scatter_(1, positions[..., None].expand_as(states), states)
        return hidden[-1]
