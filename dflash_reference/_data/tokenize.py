"""Conversations to samples, with the assistant's tokens marked and every row accounted for."""

import array
import json
import logging
import time
from collections.abc import Iterable, Iterator

import numpy as np

from .._base.errors import InputError
from .chat import ChatFormat, Turn
from .counts import BadRow, Counts
from .rows import Conversation
from .token_store import Sample

_log = logging.getLogger(__name__)

_BATCH_CHARACTERS = 500_000
_SECONDS_BETWEEN_LINES = 30.0


class _Row:
    """A conversation's sequences so far: one, unless the template rewrites earlier turns."""

    def __init__(self, conversation: Conversation, chat: ChatFormat, max_length: int) -> None:
        self.place, self._max_length = conversation.source, max_length
        self._chat, self._turns = chat, chat.turns(conversation)
        self._prompt, self._prompt_ids = "", list[int]()
        # Each is its ids, and the runs of them that are answers.
        self._sequences: list[tuple[array.array[int], list[slice]]] = []
        self.changes: dict[str, None] = {}
        self.flaw: BadRow | None = None
        self.has_long_prompt = self.is_cut = False

    def next_turn(self) -> Turn | None:
        """Return the next turn, less the start of its prompt that is encoded already."""
        try:
            turn = None if self.has_long_prompt else next(self._turns, None)
        except BadRow as error:
            turn, self.flaw = None, error
        self.changes.update(dict.fromkeys(turn.changes if turn else ()))
        if turn is None or turn.prompt is None:
            return turn
        characters, tokens = self._chat.shared_start(self._prompt, self._prompt_ids, turn.prompt)
        self._prompt, self._prompt_ids = turn.prompt, self._prompt_ids[:tokens]
        return turn._replace(prompt=turn.prompt[characters:])

    def add(self, rest_of_prompt: list[int], answer: list[int]) -> None:
        self._prompt_ids += rest_of_prompt
        prompt = array.array("i", self._prompt_ids)
        answers: list[slice] = []
        if self._sequences and prompt[: len(ids := self._sequences[-1][0])] == ids:
            _, answers = self._sequences.pop()
        answers.append(slice(len(prompt), len(prompt) + len(answer)))
        self._sequences.append((prompt + array.array("i", answer), answers))
        self.has_long_prompt = len(prompt) >= self._max_length - 1
        self.is_cut |= len(prompt) + len(answer) > self._max_length

    def samples(self) -> Iterator[Sample]:
        for ids, answers in self._sequences:
            kept = np.array(ids[: self._max_length], np.int32)
            sample = Sample(kept, np.zeros(len(kept), np.bool_))
            for answer in answers:
                sample.supervised[answer] = True
            if sample.anchor_candidates().size:
                yield sample


def tokenize(
    conversations: Iterable[Conversation], chat: ChatFormat, max_length: int, counts: Counts
) -> Iterator[tuple[str, Sample]]:
    """Stream the samples, each with the place of its row."""
    last_line = time.monotonic()
    for batch in _batches(conversations, counts):
        rows = unfinished = [_Row(conversation, chat, max_length) for conversation in batch]
        while turns := {row: turn for row in unfinished if (turn := row.next_turn())}:
            unfinished = list(turns)
            for row, ids in zip(turns, chat.encode(list(turns.values())), strict=True):
                row.add(*ids)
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
        content = [conversation.messages, conversation.tools, conversation.text]
        text = json.dumps(content, sort_keys=True, default=str)
        counts.digest.update(text.encode())
        counts.add_unused(conversation.unused_columns)
        batch.append(conversation)
        if (size := size + len(text)) >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def _count(row: _Row, max_length: int, counts: Counts) -> list[Sample]:
    if row.flaw:
        counts.refuse(row.flaw, row.place)
        return []
    if not (samples := list(row.samples())):
        too_long = f"the prompt fills --max-length {max_length}"
        too_short = "the answer has fewer than two tokens"
        counts.skipped.add(too_long if row.has_long_prompt else too_short, row.place)
        return []
    counts.used += 1
    counts.samples += len(samples)
    counts.tokens += sum(map(len, samples))
    counts.supervised_tokens += sum(int(np.count_nonzero(each.supervised)) for each in samples)
    if row.is_cut:
        counts.cut.add(f"longer than --max-length {max_length}", row.place)
    for change in row.changes:
        counts.changed.add(change, row.place)
    return samples
