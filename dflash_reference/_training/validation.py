"""Acceptance on held-out prompts, while training.

In greedy decoding the output is the target's own, whatever the drafter proposes. So the target
answers once, and each validation runs only the drafter, on every block that decoding could ask for.
"""

import logging
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._data.counts import Counts
from .._data.sources import Source
from .._decoding.session import decode_plainly
from .._decoding.trial import Answer, Trial
from .._devices import on_device
from .._errors import InputError
from .._model.drafter import Drafter, FrozenEnds
from .._model.masks import Blocks
from .._runtime.pulse import beat
from .._target import Target
from .plan import Plan

_log = logging.getLogger(__name__)

_SLOTS_AT_ONCE = 512


class _Answer(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    taps: Tensor  # [prompt and answer, taps * hidden], on the host


def validation_prompts(plan: Plan, source: Source) -> list[list[int]]:
    config, counts = plan.config, Counts(source.skip_malformed)
    room = plan.max_length
    if plan.target.position_limit:
        room = min(room, plan.target.position_limit - config.validation_tokens)
    prompts = []
    for conversation in source.read(counts, need_answers=False):
        if len(ids := plan.target.chat.prompt_ids(conversation)) <= room:
            prompts.append(ids)
        else:
            counts.skipped.add(f"the prompt has over {room} tokens", conversation.source)
        if len(prompts) == config.validation_prompts:
            break
    if not prompts:
        raise InputError(f"no prompt to validate on: {'; '.join(counts.reasons())}")
    for line in counts.reasons():
        _log.warning("Validation: %s", line)
    return prompts


class Validator:
    def __init__(
        self, plan: Plan, target: Target, prompts: list[list[int]], ends: FrozenEnds
    ) -> None:
        self._plan, self._ends = plan, ends
        limit, longest = plan.target.position_limit, plan.config.validation_tokens
        self._answers = []
        with on_device(target.device):
            for prompt in prompts:
                beat()
                room = min(longest, limit - len(prompt)) if limit else longest
                tokens = decode_plainly(target, prompt, room)
                ids = torch.tensor(prompt + tokens)
                taps, _ = target.hidden_states(ids, plan.drafter.target_layer_ids)
                self._answers.append(_Answer(prompt, tokens, taps.to("cpu", ends.head.dtype)))

    def is_due(self, step: int) -> bool:
        return step % self._plan.config.validate_every == 0 or step == self._plan.schedule.steps

    def acceptance_length(self, weights: dict[str, Tensor]) -> float:
        return self.trial(weights, "held-out prompts").acceptance_length

    @torch.no_grad()
    def trial(self, weights: dict[str, Tensor], about: str) -> Trial:
        """What `eval` would find."""
        own = {name: weight.to(self._ends.head) for name, weight in weights.items()}
        drafter = Drafter.with_weights(self._plan.drafter, own)
        answers = [
            Answer(answer.prompt, _rounds(answer.tokens, list(self._drafts(drafter, answer))))
            for answer in self._answers
        ]
        return Trial(drafter.config.block_size, about, answers)

    def _drafts(self, drafter: Drafter, answer: _Answer) -> Iterator[list[int]]:
        """What the drafter proposes after each token of the answer."""
        device, size = self._ends.head.device, drafter.config.block_size
        context = drafter.document_context(answer.taps.to(device))
        tokens = torch.tensor(answer.tokens, device=device)
        for places in torch.arange(len(tokens), device=device).split(
            max(_SLOTS_AT_ONCE // size, 1)
        ):
            beat()
            blocks = Blocks(len(answer.prompt) + places, torch.zeros_like(places), tokens[places])
            hidden = drafter(context, blocks, self._ends.embedding)
            yield from self._ends.greedy_tokens(hidden).view(-1, size)[:, 1:].tolist()


def _rounds(tokens: list[int], drafts: list[list[int]]) -> list[list[int]]:
    """A pass yields the drafts that are right, up to the first that is not, and one token more."""
    rounds, done = [tokens[:1]], 1
    while done < len(tokens):
        pairs = zip(drafts[done - 1], tokens[done:], strict=False)
        right = [draft == token for draft, token in pairs]
        rounds.append(tokens[done : done + [*right, False].index(False) + 1])
        done += len(rounds[-1])
    return rounds
