"""Acceptance on held-out prompts, while training.

In greedy decoding the output is the target's own, whatever the drafter proposes. So the target
answers once, and each validation runs only the drafter, on every block that decoding could ask for.
"""

import logging
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._base.copies import safe_copies
from .._base.devices import dtype_name, on_device
from .._base.errors import InputError
from .._base.heartbeat import beat
from .._base.metrics import Answer, Decoded, describe_method
from .._data.counts import Counts
from .._data.sources import Source
from .._decoding.answering import write_answers
from .._drafters.architectures import build_drafter
from .._drafters.backbone import Drafter, EmbedAndHead
from .._drafters.masks import Blocks
from .._formats.history import Score
from .._target.model import Target
from .plan import Plan

_log = logging.getLogger(__name__)

_SLOTS_AT_ONCE = 512
_TRAINING_PROMPTS = 3


class Reference(NamedTuple):
    """An answer that drafts are compared with."""

    prompt: list[int]
    tokens: list[int]
    taps: Tensor  # [prompt and answer, taps * hidden], on the host


def validation_prompts(plan: Plan, source: Source) -> tuple[list[list[int]], str]:
    """Return the prompts, and what the model card calls them."""
    config, counts = plan.config, Counts(source.skip_malformed)
    room = plan.max_length
    if plan.target.position_limit:
        room = min(room, plan.target.position_limit - config.validation_tokens)
    prompts, chosen = [], []
    for conversation in source.read(counts, need_answers=False):
        if len(ids := plan.target.chat.prompt_ids(conversation)) <= room:
            prompts.append(ids)
            chosen.append(conversation)
        else:
            counts.skipped.add(f"the prompt has over {room} tokens", conversation.source)
        if len(prompts) == config.validation_prompts:
            break
    if not prompts:
        raise InputError(f"no prompt to validate on: {'; '.join(counts.reasons())}")
    overlap = plan.samples.origins.describe_overlap(chosen)
    for line in counts.reasons() + overlap:
        _log.warning("Validation: %s", line)
    return prompts, "prompts that overlap the training data" if overlap else "validation prompts"


def answer_limit(plan: Plan, prompt: list[int]) -> int:
    limit, longest = plan.target.position_limit, plan.config.validation_tokens
    return min(longest, limit - len(prompt)) if limit else longest


def answer_live(plan: Plan, target: Target, prompts: list[list[int]]) -> list[Reference]:
    limits, references = [answer_limit(plan, prompt) for prompt in prompts], []
    for prompt, tokens, *_ in write_answers(target, prompts, limits):
        beat()
        with on_device(target.device):
            ids = torch.tensor(prompt + tokens)
            taps, _final = target.hidden_states(ids, plan.drafter.target_layer_ids)
        references.append(Reference(prompt, tokens, taps.to("cpu", plan.drafter_dtype)))
    return references


class Validator:
    def __init__(self, plan: Plan, answers: list[Reference], frozen: EmbedAndHead) -> None:
        self._plan, self._answers, self._frozen = plan, answers, frozen

    def is_due(self, step: int) -> bool:
        return step % self._plan.config.validate_every == 0 or step == self._plan.schedule.steps

    def score(self, weights: dict[str, Tensor], about: str) -> Score:
        plan, decoded = self._plan, self.decode(weights, about)
        tokens, dtype = plan.config.validation_tokens, dtype_name(plan.drafter_dtype)
        method = describe_method("greedy", tokens, decoded.block_size, dtype)
        figures = len(decoded.answers), decoded.acceptance_length, decoded.standard_error
        return Score(about, method, *figures)

    @torch.no_grad()
    def decode(self, weights: dict[str, Tensor], about: str) -> Decoded:
        """Compute the rounds that greedy speculative decoding would take, as in `eval`."""
        with safe_copies():
            own = {name: weight.to(self._frozen.head) for name, weight in weights.items()}
        return self._decode(build_drafter(self._plan.drafter, own), about)

    @torch.no_grad()
    def decode_with(self, stored: Drafter) -> Decoded:
        """Like `decode`, for a drafter from disk."""
        self._plan.target.check_fits(stored.config)
        if set(stored.config.target_layer_ids) != set(self._plan.drafter.target_layer_ids):
            raise InputError("it reads other layers of the target than this run")
        return self._decode(stored.to(self._frozen.head), "validation prompts")

    def _decode(self, drafter: Drafter, about: str) -> Decoded:
        answers = [
            Answer(answer.prompt, _rounds(answer.tokens, list(self._drafts(drafter, answer))))
            for answer in self._answers
        ]
        return Decoded(drafter.config.draft_count + 1, about, answers)

    def _drafts(self, drafter: Drafter, answer: Reference) -> Iterator[list[int]]:
        """What the drafter proposes after each token of the answer."""
        device, size = self._frozen.head.device, drafter.config.block_size
        taps = self._plan.drafter.target_layer_ids  # a stored drafter has them sorted
        order = list(map(taps.index, drafter.config.target_layer_ids))
        states = answer.taps.to(device).unflatten(1, (len(taps), -1))[:, order].flatten(1)
        context = drafter.document_context(states)
        tokens = torch.tensor(answer.tokens, device=device)
        blocks_at_once = max(_SLOTS_AT_ONCE // size, 1)
        for places in torch.arange(len(tokens), device=device).split(blocks_at_once):
            beat()
            blocks = Blocks(len(answer.prompt) + places, torch.zeros_like(places), tokens[places])
            hidden = drafter(context, blocks, self._frozen.embedding)
            drafts = drafter.propose(hidden, blocks.anchor_tokens, self._frozen)
            yield from drafts.tokens.view(len(places), -1).tolist()


def _rounds(tokens: list[int], drafts: list[list[int]]) -> list[list[int]]:
    """Split an answer into verification passes: the accepted drafts, and one token more."""
    rounds, done = [tokens[:1]], 1
    while done < len(tokens):
        pairs = zip(drafts[done - 1], tokens[done:], strict=False)
        right = [draft == token for draft, token in pairs]
        rounds.append(tokens[done : done + [*right, False].index(False) + 1])
        done += len(rounds[-1])
    return rounds


def training_prompts(plan: Plan) -> list[list[int]]:
    """Take the prompts of the run's first samples, for want of held-out ones."""
    prompts = []
    for position in range(min(_TRAINING_PROMPTS, plan.schedule.length or 1, len(plan.samples))):
        sample = plan.sample_at(position)
        # Plain text has no prompt, so its first half serves.
        length = int(np.argmax(sample.supervised))
        prompts.append(sample.ids[: length if length > 1 else len(sample) // 2].tolist())
    return prompts
