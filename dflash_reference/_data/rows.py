"""A row of any supported shape to a conversation."""

import dataclasses
import reprlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from .._errors import InputError
from .counts import BadRow
from .files import is_text, parse_json

_CHAT_KEYS = ("messages", "conversations", "conversation")
_PROMPT_KEYS = ("question", "prompt", "instruction", "input")
_ANSWER_KEYS = ("answer", "response", "completion", "output")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "observation": "tool",
    "function": "tool",
    "function_response": "tool",
}

Message = dict[str, Any]


@dataclass(frozen=True)
class Columns:
    """Names that the user gave. Without any, a row's keys tell its shape."""

    messages: str | None = None
    prompt: str | None = None
    response: str | None = None
    text: str | None = None


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    source: str  # file and line, for errors
    tools: list[Any] | None = None
    text: str | None = None  # plain text, in place of messages

    @classmethod
    def of_prompt(cls, prompt: str) -> "Conversation":
        if not _text(prompt, "the prompt").strip():
            raise InputError("the prompt is empty")
        return cls([{"role": "user", "content": prompt}], "the prompt")

    @property
    def prompt(self) -> list[Message]:
        """The messages that lead up to the last answer, or all of them if none follows."""
        answered = self.messages[-1]["role"] == "assistant"
        return self.messages[:-1] if answered else self.messages


def parse_row(raw: object, source: str, columns: Columns, need_answers: bool) -> Conversation:
    if isinstance(raw, BadRow):
        raise raw
    row = _fold_keys(raw, "each row")
    if columns.response and not need_answers and columns.response.strip().lower() not in row:
        columns = dataclasses.replace(columns, response=None)
    if columns.text:
        return Conversation([], source, text=_text(row[_column(row, columns.text)], "text"))
    if columns.messages:
        messages = _messages(row[_column(row, columns.messages)])
    elif columns.prompt or columns.response:
        messages = _pair(row, columns)
    elif chats := _filled(row, _CHAT_KEYS):
        messages = _messages(row[chats[0]])
    elif "text" in row and not _filled(row, _PROMPT_KEYS + _ANSWER_KEYS):
        return Conversation([], source, text=_text(row["text"], "text"))
    else:
        messages = _pair(row, columns)

    if messages[0]["role"] == "assistant":
        raise BadRow("the first message is the assistant's, so it has no prompt")
    if need_answers and all(message["role"] != "assistant" for message in messages):
        detail = f"add an assistant message or {_either(_ANSWER_KEYS)}, or give --response-column"
        raise BadRow("no answer", detail)
    if row.get("system") and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _text(row["system"], "system")})
    return Conversation(messages, source, _objects(row.get("tools") or [], "tools") or None)


def _column(row: dict[str, Any], name: str) -> str:
    if (key := name.strip().lower()) not in row:
        raise BadRow(f"no column {name!r}", _found(row))
    return key


def _filled(row: dict[str, Any], keys: Sequence[str]) -> list[str]:
    return [key for key in keys if row.get(key, "") != ""]


def _pair(row: dict[str, Any], columns: Columns) -> list[Message]:
    prompts = _side(row, columns.prompt, _PROMPT_KEYS, columns.response, "--prompt-column")
    answers = _side(row, columns.response, _ANSWER_KEYS, columns.prompt, "--response-column")
    if not prompts:
        expected = f"messages, conversations, text or {_either(_PROMPT_KEYS)}"
        flags = "--prompt-column, --response-column, --messages-column and --text-column"
        raise BadRow("no known column", f"expected {expected}; {_found(row)}. {flags} name others")
    messages = []
    for role, keys in (("user", prompts), ("assistant", answers)):
        if len(keys) == 1 and isinstance(row[keys[0]], list):
            messages += _messages(row[keys[0]])
        elif keys:
            parts = [_text(row[key], key) for key in keys]
            messages.append({"role": role, "content": "\n\n".join(parts)})
    return messages


def _side(
    row: dict[str, Any], given: str | None, usual: Sequence[str], other: str | None, flag: str
) -> list[str]:
    """The keys that hold the prompt, or the answer."""
    if given:
        return [_column(row, given)]
    present = [key for key in usual if key in row and key != (other or "").strip().lower()]
    keys = _filled(row, present) or present[:1]
    if len(keys) > 1 and keys != ["instruction", "input"]:  # Alpaca's prompt has two parts
        raise BadRow(f"both {keys[0]} and {keys[1]} are present", f"choose with {flag}")
    return keys


def _messages(value: object) -> list[Message]:
    if not (items := _objects(value, "messages")):
        raise BadRow("messages must be a list with at least one message")
    return list(map(_message, items))


def _message(raw: object) -> Message:
    message = _fold_keys(raw, "each message")
    speaker = message.get("role", message.pop("from", None))
    content = message.get("content", message.pop("value", None))
    role = str(speaker).strip().lower()
    if role == "function_call":  # ShareGPT writes a call as a turn of JSON
        role, content, message["tool_calls"] = "assistant", "", content
    if (role := _SHAREGPT_ROLES.get(role, role)) not in _ROLES:
        detail = f"a message has role {reprlib.repr(speaker)}; expected {_either(_ROLES)}"
        raise BadRow("an unknown role", detail)
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = list(map(_tool_call, _objects(calls, "tool_calls")))
    if isinstance(content, list):
        content = "".join(
            _text(_fold_keys(part, "each part").get("text"), "part") for part in content
        )
    content = "" if content is None and calls is not None else _text(content, "content")
    return {**message, "role": role, "content": content}


def _tool_call(raw: object) -> dict[str, Any]:
    """OpenAI's shape, with the arguments parsed as servers do before they apply the template."""
    call = _fold_keys(raw, "each tool call")
    if "function" not in call:
        call = {"type": "function", "function": call}
    function = _fold_keys(call["function"], "each tool call")
    function["name"] = _text(function.get("name"), "a tool's name")
    if isinstance(arguments := function.get("arguments") or {}, str):
        parsed = parse_json(arguments)
        arguments = parsed if isinstance(parsed, dict) else arguments
    return {**call, "function": {**function, "arguments": arguments}}


def _objects(value: object, key: str) -> list[Any]:
    """Tables hold lists as JSON text."""
    value = parse_json(value) if isinstance(value, str) else value
    if isinstance(value, BadRow):
        raise BadRow(f"{key} must be a list, or one written as JSON", str(value))
    if not isinstance(value, list | dict):
        raise BadRow(f"{key} must be a list", f"found {reprlib.repr(value)}")
    return value if isinstance(value, list) else [value]


def _fold_keys(value: object, what: str) -> dict[str, Any]:
    """Lower the keys' case, and drop nulls: table exports write them for unused columns."""
    if not isinstance(value, dict):
        raise BadRow(f"{what} must be a JSON object", f"found {reprlib.repr(value)}")
    present = [(key.strip().lower(), item) for key, item in value.items() if item is not None]
    if len(folded := dict(present)) < len(present):
        raise BadRow("two keys differ only in letter case or spaces", _found(value))
    return folded


def _text(value: object, key: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise BadRow(f"{key} must be text", f"found {reprlib.repr(value)}")
    if not is_text(text := str(value)):
        raise BadRow(f"{key} holds half of a surrogate pair, which is not text")
    return text


def _found(keys: Iterable[str]) -> str:
    return f"found keys {[key[:40] for key in keys][:20]}"


def _either(names: Sequence[str]) -> str:
    return f"one of {', '.join(names)}"
