"""Conversations to samples, with the assistant's tokens marked and every row accounted for."""

import array
import json
import logging
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from .._base.errors import InputError
from .chat import ChatFormat
from .counts import BadRow, Counts
from .prompts import shared_length
from .rows import Conversation
from .stored_tokens import Step
from .token_store import Sample

_log = logging.getLogger(__name__)

_BATCH_CHARACTERS = 500_000
_SECONDS_BETWEEN_LINES = 30.0
# A prompt is encoded from this many characters before it departs from the previous one.
_OVERLAP = 128
_LEAST_OVERLAP_TOKENS = 4
_as_json = json.JSONEncoder(sort_keys=True, default=str).encode


class _Texts(NamedTuple):
    """What is encoded for one turn."""

    previous: str  # the end of the previous prompt, or empty if `prompt` is whole
    prompt: str  # from the same character on
    answer: str


class _Row:
    """A conversation's steps so far. Each holds only what is new, so they take linear room."""

    def __init__(self, conversation: Conversation, chat: ChatFormat, max_length: int) -> None:
        self.place, self.text = conversation.source, conversation.text
        self._chat, self._max_length = chat, max_length
        stored = chat.stored(conversation)
        self._turns = chat.turns(conversation, stored.places)
        self.changes = dict.fromkeys(f"{each}, so its text is encoded" for each in stored.problems)
        self.changes |= dict.fromkeys(chat.changes(conversation, stored.places))
        self.flaw: BadRow | None = None
        self.has_long_prompt = self.is_cut = False
        self._steps: list[Step] = []
        # Of the last turn that was rendered: its prompt, and the ids of that and its answer.
        self._prompt, self._ids, self._prompt_length = "", list[int](), 0
        for step in stored.steps:
            self.add_step(step)

    def next_turn(self) -> _Texts | None:
        try:
            is_full = self._prompt_length >= self._max_length - 1
            turn = None if is_full or self.flaw else next(self._turns, None)
        except BadRow as error:
            turn, self.flaw = None, error
        if turn is None:
            return None
        self.changes.update(dict.fromkeys(turn.changes))
        previous, self._prompt = self._prompt, self._prompt[: turn.kept] + turn.prompt
        if (start := turn.kept - _OVERLAP) < _OVERLAP:
            return _Texts("", self._prompt, turn.answer)
        return _Texts(previous[start:], self._prompt[start:], turn.answer)

    def add_turn(self, previous: list[int], prompt: list[int], answer: list[int]) -> None:
        """Take the ids of the texts that `next_turn` gave."""
        kept, length = 0, self._prompt_length
        if previous:
            # Text that is cut anywhere starts with other tokens, and soon falls into step.
            shared = shared_length(previous, prompt)
            settled = previous[shared // 2 :]
            if (
                shared >= _LEAST_OVERLAP_TOKENS
                and settled == self._ids[length - len(settled) : length]
            ):
                kept, prompt = length - (len(previous) - shared), prompt[shared:]
            else:
                (prompt,) = self._chat.encoder.prompts([self._prompt])
        more = shared_length(self._ids[kept:], prompt)
        self.add_step(Step(kept + more, prompt[more:], answer))
        self._ids[kept:], self._prompt_length = prompt + answer, kept + len(prompt)

    def add_step(self, step: Step) -> None:
        self._steps.append(step)
        prompt_length = step.shared + len(step.prompt)
        self.has_long_prompt |= prompt_length >= self._max_length - 1
        self.is_cut |= prompt_length + len(step.answer) > self._max_length
        try:
            self._chat.check_ids(
                (step.prompt + step.answer)[: max(self._max_length - step.shared, 0)]
            )
        except BadRow as error:
            self.flaw = error

    def samples(self) -> Iterator[Sample]:
        """Yield one sample, and one more whenever a prompt does not continue the step before."""
        ids, answers = array.array("i"), list[slice]()
        for step in [*self._steps, Step(0, [], [])]:
            if step.shared < len(ids):
                if answers:
                    kept = np.array(ids[: self._max_length], np.int32)
                    sample = Sample(kept, np.zeros(len(kept), np.bool_))
                    for answer in answers:
                        sample.supervised[answer] = True
                    if sample.anchor_candidates().size:
                        yield sample
                del ids[step.shared :], answers[:]
            ids.fromlist(step.prompt)
            if len(ids) < self._max_length:
                answers.append(slice(len(ids), len(ids) + len(step.answer)))
            ids.fromlist(step.answer)


def tokenize(
    conversations: Iterable[Conversation], chat: ChatFormat, max_length: int, counts: Counts
) -> Iterator[tuple[str, Sample]]:
    """Stream the samples, each with the place of its row."""
    last_line = time.monotonic()
    for batch in _batches(conversations, counts):
        rows = [_Row(conversation, chat, max_length) for conversation in batch]
        _encode(rows, chat)
        for row in rows:
            yield from ((row.place, sample) for sample in _count(row, max_length, counts))
        if time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            _log.info("Tokenized %s rows", f"{counts.read:,}")
    if not counts.samples:
        reasons = "; ".join(counts.reasons())
        raise InputError(f"nothing to learn from: no row has supervised tokens; {reasons}")


def _batches(conversations: Iterable[Conversation], counts: Counts) -> Iterator[list[Conversation]]:
    batch, size = [], 0
    for conversation in conversations:
        mode = [] if conversation.thinking is None else [conversation.thinking]
        text = _as_json([conversation.messages, conversation.tools, conversation.text, *mode])
        counts.digest.update(text.encode())
        counts.add_unused(conversation.unused_columns)
        batch.append(conversation)
        if (size := size + len(text)) >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def _encode(rows: list[_Row], chat: ChatFormat) -> None:
    """Encode the plain texts, then every row's first turn, then every row's second, and so on."""
    encoder, plain = chat.encoder, {row: row.text for row in rows if row.text is not None}
    for row, ids in zip(plain, encoder.plain_texts(list(plain.values())), strict=True):
        row.add_step(Step(0, ids[:1], ids[1:]))
    while turns := {row: turn for row in rows if (turn := row.next_turn())}:
        rows, (previous, prompts, answers) = list(turns), zip(*turns.values(), strict=True)
        overlaps = iter(encoder.prompts(list(filter(None, previous))))
        encoded = encoder.prompts(prompts), encoder.answers(prompts, answers)
        for row, text, prompt, answer in zip(rows, previous, *encoded, strict=True):
            row.add_turn(next(overlaps) if text else [], prompt, answer)


def _count(row: _Row, max_length: int, counts: Counts) -> Iterator[Sample]:
    if row.flaw:
        counts.refuse(row.flaw, row.place)
        return
    before = counts.samples
    for sample in row.samples():
        counts.samples += 1
        counts.tokens += len(sample)
        counts.supervised_tokens += int(np.count_nonzero(sample.supervised))
        yield sample
    if counts.samples == before:
        too_long = f"the prompt fills --max-length {max_length}"
        too_short = "the answer has fewer than two tokens"
        counts.skipped.add(too_long if row.has_long_prompt else too_short, row.place)
        return
    counts.used += 1
    if row.is_cut:
        counts.cut.add(f"longer than --max-length {max_length}", row.place)
    for change in row.changes:
        counts.changed.add(change, row.place)
