"""One row, whose answers are replaced turn by turn."""

import collections
import hashlib
from collections.abc import Sequence

from .._data.chat import CUT_OFF
from .._data.messages import Message
from .._data.rows import Conversation


class Rewrite:
    """A row in progress. Until `is_done`, `conversation` awaits `answer`, `refuse` or `fail`."""

    def __init__(self, row: int, digest: str, original: Conversation) -> None:
        self.row, self.digest = row, digest
        self.conversation = Conversation([], original.source, original.tools, original.text)
        self.answers = 0
        self.tokens: int | None = 0  # None: the server did not say
        self.changes: list[str] = []
        questions = (each["content"] for each in original.messages if each["role"] == "user")
        if not all(question.strip() for question in questions):
            self.changes.append("a user's message is empty, and is answered as it is")
        self.refusal: str | None = None
        self.failure: str | None = None
        self._ahead = collections.deque(_plan(original.messages))
        self._advance()

    @property
    def is_done(self) -> bool:
        return not self._ahead

    def seed(self, run_seed: int) -> int:
        """Return this turn's seed. Equal rows get different ones, and order does not matter."""
        digest = hashlib.sha256(f"{run_seed} {self.row} {self.answers}".encode()).digest()
        return int.from_bytes(digest[:4]) >> 1  # some servers take no more than an int32

    def answer(self, message: Message, tokens: int | None, is_cut: bool) -> None:
        self.tokens = None if tokens is None or self.tokens is None else self.tokens + tokens
        if not any(str(value).strip() for key, value in message.items() if key != "role"):
            self.refuse("the target's answer is empty")
            return
        self.conversation.messages.append({**message, **CUT_OFF} if is_cut else message)
        self.answers += 1
        self._ahead.popleft()
        if is_cut:
            self._end("an answer is cut at the token limit")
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
        while messages[-1]["role"] != "assistant" or messages[-1].get("weight") == 0:
            messages.pop()
        self._end(reason)

    def fail(self, reason: str) -> None:
        """Give the row up for now: another run may get an answer."""
        self.failure = reason
        self._ahead.clear()

    def _end(self, reason: str) -> None:
        self.changes.append(f"{reason}; the chat ends early" if self._ahead else reason)
        self._ahead.clear()

    def _advance(self) -> None:
        while self._ahead and (message := self._ahead[0]) is not None:
            self.conversation.messages.append(message)
            self._ahead.popleft()


def _plan(messages: Sequence[Message]) -> list[Message | None]:
    """List the messages that stay, and None for each that the target writes."""
    plan: list[Message | None] = []
    has_result = False
    for message in reversed(messages):
        if message["role"] != "assistant":
            has_result = message["role"] == "tool"
            plan.append(message)
        elif has_result or message.get("weight") == 0:
            # The tools cannot be run again, and their results fit only the calls in the data.
            plan.append({**message, "weight": 0})
        else:
            plan.append(None)
    if messages and messages[-1]["role"] != "assistant":
        plan.insert(0, None)
    # With nothing to rewrite, the row stays as it is.
    return plan[::-1] if None in plan else list(messages)
