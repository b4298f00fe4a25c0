"""Other forms of a chat's tool calls, for templates that refuse the usual one."""

import hashlib
import json
from collections.abc import Callable, Iterator
from typing import Any

from .messages import Message

_ID_LENGTH = 9


def other_forms(messages: list[Message]) -> Iterator[list[Message]]:
    """Yield the chat with ids as Mistral's templates want them, then arguments as DeepSeek's do."""
    if any("tool_calls" in message for message in messages):
        yield [
            {**message, "tool_call_id": _short(message.get("tool_call_id"))}
            if message["role"] == "tool"
            else _with_calls(message, lambda call: {"id": _short(call.get("id"))})
            for message in messages
        ]
        yield [_with_calls(message, _arguments_as_text) for message in messages]


def _with_calls(message: Message, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Message:
    if "tool_calls" not in message:
        return message
    return {**message, "tool_calls": [call | change(call) for call in message["tool_calls"]]}


def _short(call_id: object) -> str:
    text = str(call_id)
    return (
        text
        if len(text) == _ID_LENGTH
        else hashlib.sha256(ascii(text).encode()).hexdigest()[:_ID_LENGTH]
    )


def _arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(arguments := call["function"]["arguments"], str):
        arguments = json.dumps(arguments, ensure_ascii=False, default=str)
    return {"function": {**call["function"], "arguments": arguments}}
