"""The token ids that `regenerate` stores beside an answer: its prompt's, and its own.

Text cannot stand in for them: a model may write tokens that encoding its text does not give, and
a template may write today's date. An answer's `target_tokens` is an object with:

- `version`: 1.
- `chat_format`: a fingerprint of the vocabulary and the chat template.
- `shared`: how many ids the prompt shares with the start of the previous stored prompt and answer.
- `ids`: the rest of the prompt, then the answer, as little-endian int32 in zlib and base64.
- `answer_length`: how many of those are the answer's, with any stop token.
- `check`: a hash of the tools, the messages through this one, and the ids stored so far.
"""

import base64
import hashlib
import json
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .messages import TARGET_TOKENS, Message, own_turn
from .prompts import shared_length
from .rows import REASONING_KEYS, Conversation

VERSION = 1
_CHECKED_KEYS = ("role", "content", "name", "tool_calls", "tool_call_id", *REASONING_KEYS)
_FIELDS = ("version", "chat_format", "shared", "ids", "answer_length")


class Step(NamedTuple):
    """A prompt and its answer, of a chat in which each prompt repeats much of the step before."""

    shared: int  # ids of the previous step's prompt and answer, with which the prompt starts
    prompt: list[int]  # the rest of it
    answer: list[int]


class Stored(NamedTuple):
    steps: list[Step]
    places: set[int]  # of the messages whose answers the steps hold
    problems: list[str]  # why other stored ids cannot be used


def store(
    chat_format: str, history: Conversation, answer: Message, prompt_ids: list[int], ids: list[int]
) -> Message:
    """Return the answer to `history` with its token ids."""
    previous: list[int] = []
    for message in history.messages:
        if earlier := own_turn(message).get(TARGET_TOKENS):
            previous[earlier["shared"] :] = _unpack(earlier["ids"])
    shared = shared_length(previous, prompt_ids)
    packed = base64.b64encode(zlib.compress(np.array(prompt_ids[shared:] + ids, "<i4").tobytes()))
    values = VERSION, chat_format, shared, packed.decode(), len(ids)
    record: dict[str, Any] = dict(zip(_FIELDS, values, strict=True))
    answer = {**answer, TARGET_TOKENS: record}
    *_, (_, _, record["check"]) = _records([*history.messages, answer], history.tools)
    return answer


def has_stored(conversation: Conversation) -> bool:
    return any(TARGET_TOKENS in own_turn(message) for message in conversation.messages)


def load(chat_format: str, conversation: Conversation) -> Stored:
    """Return the stored steps that still fit the row's text and the target."""
    stored = Stored([], set(), [])
    passed_over: list[dict[str, Any]] = []
    for place, record, check in _records(conversation.messages, conversation.tools):
        if record.get("version") != VERSION:
            stored.problems.append("a newer release stored an answer's token ids")
        elif record.get("chat_format") != chat_format:
            stored.problems.append("an answer's token ids are of another tokenizer or template")
        elif record.get("check") != check:
            stored.problems.append("the row was edited since an answer's token ids were stored")
        elif own_turn(conversation.messages[place]).get("weight") != 0:
            # The check covers their ids, which this prompt may repeat.
            stored.steps.extend(Step(r["shared"], _unpack(r["ids"]), []) for r in passed_over)
            passed_over.clear()
            ids, length = _unpack(record["ids"]), record["answer_length"]
            stored.steps.append(Step(record["shared"], ids[:-length], ids[-length:]))
            stored.places.add(place)
            continue
        passed_over.append(record)
    return stored


def _records(
    messages: Sequence[Message], tools: object
) -> Iterator[tuple[int, dict[str, Any], str]]:
    """Yield each record with its message's place, and the check that it should have."""
    history = hashlib.sha256(_as_bytes(tools or None))
    for place, message in enumerate(messages):
        if isinstance(record := (answer := own_turn(message)).get(TARGET_TOKENS), dict):
            history.update(_as_bytes([record.get(key) for key in _FIELDS]))
            check = history.copy()
            check.update(_as_bytes([answer.get(key) for key in _CHECKED_KEYS]))
            yield place, record, check.hexdigest()[:16]
        history.update(_as_bytes([message.get(key) for key in _CHECKED_KEYS]))


def _as_bytes(value: object) -> bytes:
    return json.dumps(value, sort_keys=True, default=str).encode()


def _unpack(packed: str) -> list[int]:
    ids: list[int] = np.frombuffer(zlib.decompress(base64.b64decode(packed)), "<i4").tolist()
    return ids
