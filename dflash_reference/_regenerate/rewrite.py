"""One row, whose answers are replaced turn by turn."""

import collections
import dataclasses
import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .._data.chat import CUT_OFF
from .._data.messages import TARGET_TURN, Message, own_turn, without_stored
from .._data.reasoning import is_empty
from .._data.rows import Conversation

_EMPTY, _CUT = "the target's answer is empty", "an answer is cut at the token limit"


class _Open(NamedTuple):
    """A turn that the target writes."""

    recorded: Message | None  # which stays in the history, in a trace of tool calls


class Rewrite:
    """A row in progress. Until `is_done`, `conversation` awaits `answer`, `refuse` or `fail`.

    Each answer follows the new answers before it. But tools cannot be run again, and their results
    fit only the calls in the data. So in a row with results each answer follows the recorded
    history, and is stored inside the recorded turn, which gets weight 0.
    """

    def __init__(self, row: int, digest: str, original: Conversation) -> None:
        self.row, self.digest = row, digest
        self.conversation = dataclasses.replace(original, messages=[])
        self.answers = 0
        self.tokens: int | None = 0  # None: the server did not say
        self.changes: list[str] = []
        questions = (each["content"] for each in original.messages if each["role"] == "user")
        if not all(question.strip() for question in questions):
            self.changes.append("a user's message is empty, and is answered as it is")
        self.refusal: str | None = None
        self.failure: str | None = None
        self._ahead = collections.deque(_plan(original.messages))
        self._turn = 0
        self._advance()

    @property
    def is_done(self) -> bool:
        return not self._ahead

    def seed(self, run_seed: int) -> int:
        """Return this turn's seed. Equal rows get different ones, and order does not matter."""
        digest = hashlib.sha256(f"{run_seed} {self.row} {self._turn}".encode()).digest()
        return int.from_bytes(digest[:4]) >> 1  # some servers take no more than an int32

    def answer(self, message: Message, tokens: int | None, is_cut: bool) -> None:
        self.tokens = None if tokens is None or self.tokens is None else self.tokens + tokens
        turn, is_blank = self._ahead[0], is_empty(message)
        recorded = turn.recorded if isinstance(turn, _Open) else None
        if is_blank and not recorded:
            self.refuse(_EMPTY)
            return
        self._ahead.popleft()
        self._turn += 1
        message = {**message, **CUT_OFF} if is_cut else message
        self.answers += not is_blank
        if recorded:
            self.conversation.messages.append(
                recorded | ({} if is_blank else {TARGET_TURN: message})
            )
            if is_blank or is_cut:
                self._note(_EMPTY if is_blank else _CUT)
        else:
            self.conversation.messages.append(message)
            if is_cut:
                self._end(_CUT)
            elif "tool_calls" in message and self._ahead:
                self._end("the target calls a tool, and the data has no result for that")
        self._advance()

    def refuse(self, reason: str) -> None:
        """End the row at a prompt that can get no answer. The turns that have one are kept."""
        messages = self.conversation.messages
        if not self.answers:
            self.refusal = reason
            self._ahead.clear()
            return
        while not _is_answer(messages[-1]):
            messages.pop()
        self._end(reason)

    def fail(self, reason: str) -> None:
        """Give the row up for now: another run may get an answer."""
        self.failure = reason
        self._ahead.clear()

    def _note(self, change: str) -> None:
        if change not in self.changes:
            self.changes.append(change)

    def _end(self, reason: str) -> None:
        self._note(f"{reason}; the chat ends early" if self._ahead else reason)
        self._ahead.clear()

    def _advance(self) -> None:
        while self._ahead and not isinstance(message := self._ahead[0], _Open):
            self.conversation.messages.append(message)
            self._ahead.popleft()


def _is_answer(message: Message) -> bool:
    return message["role"] == "assistant" and own_turn(message).get("weight") != 0


def _plan(messages: Sequence[Message]) -> Iterator[Message | _Open]:
    """Yield the messages that stay, and the turns that the target writes."""
    is_trace = any(message["role"] == "tool" for message in messages)
    for place, message in enumerate(messages, start=1):
        kept = without_stored(message)
        if not _is_answer(message):
            yield kept
        elif is_trace and place < len(messages) and not is_empty(message):
            yield _Open(kept | {"weight": 0})
        else:
            yield _Open(None)
    if messages and messages[-1]["role"] != "assistant":
        yield _Open(None)
