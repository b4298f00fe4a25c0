"""Parse a row of any supported shape into a conversation."""

import dataclasses
import json
import reprlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from .._base.errors import InputError
from .counts import BadRow
from .files import is_text, parse_json

_CHAT_KEYS = ("messages", "conversations", "conversation")
_PROMPT_KEYS = ("question", "prompt", "instruction", "input")
_ANSWER_KEYS = ("answer", "response", "completion", "output")
_SYSTEM_KEYS, _TOOL_KEYS = ("system", "system_prompt"), ("tools", "functions")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_USUAL_KEYS = (
    *(*_CHAT_KEYS, *_PROMPT_KEYS, *_ANSWER_KEYS, *_SYSTEM_KEYS, *_TOOL_KEYS, *REASONING_KEYS),
    *("text", "context", "history"),
)
_ROLES = ("system", "developer", "user", "assistant", "tool")
_SHAREGPT_ROLES = {
    "human": "user",
    **dict.fromkeys(["gpt", "chatgpt", "model", "bing", "bard"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response", "ipython"], "tool"),
}

Message = dict[str, Any]


@dataclass(frozen=True)
class Columns:
    """The column names that the user gave. Without any, a row's keys tell its shape."""

    messages: str | None = None
    prompt: str | None = None
    response: str | None = None
    text: str | None = None

    def wanted(self) -> set[str]:
        """List the columns that may be read, in lower case."""
        return {*_USUAL_KEYS, *(name.strip().lower() for name in vars(self).values() if name)}


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    source: str  # file and line, for errors
    tools: list[Any] | None = None
    text: str | None = None  # plain text, in place of messages
    unused_columns: Sequence[str] = ()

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
    """Turn one raw row into a conversation, or raise `BadRow`. Columns left over are unused."""
    if isinstance(raw, BadRow):
        raise raw
    row = _fold_keys(raw, "each row")
    if columns.response and not need_answers and columns.response.strip().lower() not in row:
        columns = dataclasses.replace(columns, response=None)
    if columns.messages:
        messages = _messages(row.pop(_column(row, columns.messages)))
    elif columns.prompt or columns.response:
        messages = _pair(row, columns)
    elif not columns.text and (chat := _chat_column(row)):
        messages = _messages(row.pop(chat))
    elif columns.text or ("text" in row and not _filled(row, _PROMPT_KEYS + _ANSWER_KEYS)):
        text = _text(row.pop(_column(row, columns.text or "text")), "text")
        return Conversation([], source, text=text, unused_columns=_unused(row))
    else:
        messages = _pair(row, columns)

    if messages[0]["role"] == "assistant":
        raise BadRow("the first message is the assistant's, so it has no prompt")
    if need_answers and all(message["role"] != "assistant" for message in messages):
        detail = (
            "have the target write one with `dflash-reference regenerate`, add an assistant "
            f"message or one of {', '.join(_ANSWER_KEYS)}, or give --response-column"
        )
        raise BadRow("no answer", detail)
    if not row:
        return Conversation(messages, source)
    if messages[0]["role"] != "system" and (keys := _filled(row, _SYSTEM_KEYS)):
        messages.insert(0, {"role": "system", "content": _text(row.pop(keys[0]), keys[0])})
    keys = [key for key in _TOOL_KEYS if _looks_like_json(row.get(key))]
    tools = _objects(row.pop(keys[0]), keys[0]) if keys else None
    return Conversation(messages, source, tools or None, unused_columns=_unused(row))


def _chat_column(row: dict[str, Any]) -> str | None:
    """Find the column of messages. Beside a pair, a column of that name may hold an id."""
    for key in _filled(row, _CHAT_KEYS):
        if _looks_like_json(row[key]) or not _filled(row, _PROMPT_KEYS):
            return key
    return None


def _looks_like_json(value: object) -> bool:
    is_text = isinstance(value, str) and value.lstrip().startswith(("[", "{"))
    return is_text or isinstance(value, list | dict)


def _column(row: dict[str, Any], name: str) -> str:
    if (key := name.strip().lower()) not in row:
        raise BadRow(f"no column {name!r}", _found(row))
    return key


def _filled(row: dict[str, Any], keys: Iterable[str]) -> list[str]:
    return [key for key in keys if row.get(key, "") != ""]


def _unused(row: dict[str, Any]) -> list[str]:
    """List the columns left over, except the row number that `regenerate` writes."""
    return [key for key in _filled(row, row) if not (key == "row" and isinstance(row[key], int))]


def _pair(row: dict[str, Any], columns: Columns) -> list[Message]:
    prompts = _side(row, columns.prompt, _PROMPT_KEYS, columns.response, "--prompt-column")
    answers = _side(row, columns.response, _ANSWER_KEYS, columns.prompt, "--response-column")
    if not prompts:
        expected = f"messages, conversations, text or one of {', '.join(_PROMPT_KEYS)}"
        flags = "--prompt-column, --response-column, --messages-column and --text-column"
        raise BadRow("no known column", f"expected {expected}; {_found(row)}. {flags} name others")
    if prompts == ["instruction"] and not columns.prompt:  # Dolly's has two parts
        prompts += _filled(row, ["context"])
    messages = _history(row) if "history" in row else []
    for role, keys in (("user", prompts), ("assistant", answers)):
        if len(keys) == 1 and isinstance(row[keys[0]], list):
            messages += _messages(row[keys[0]])
        elif keys:
            parts = [_text(row[key], key) for key in keys]
            messages.append({"role": role, "content": "\n\n".join(parts)})
    for key in prompts + answers:
        row.pop(key, None)
    for key in REASONING_KEYS if answers and row else ():
        if isinstance(row.get(key), str):
            messages[-1][key] = row.pop(key)
    return messages


def _history(row: dict[str, Any]) -> list[Message]:
    """Parse LLaMA-Factory's earlier pairs. A column of another shape stays unused."""
    pairs = parse_json(row["history"]) if isinstance(row["history"], str) else row["history"]
    if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        return []
    del row["history"]
    return [
        {"role": role, "content": _text(text, "history")}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _side(
    row: dict[str, Any], given: str | None, usual: Sequence[str], other: str | None, flag: str
) -> list[str]:
    """Find the keys that hold the prompt, or the answer."""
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
        detail = f"a message has role {reprlib.repr(speaker)}; expected one of {', '.join(_ROLES)}"
        raise BadRow("an unknown role", detail)
    calls = message.pop("tool_calls", message.pop("function_call", None))
    if calls and (calls := _objects(calls, "tool_calls")):
        message["tool_calls"] = list(map(_tool_call, calls))
    if role == "tool" and _is_structured_result(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif isinstance(content, list):
        parts = [_fold_keys(part, "each part") for part in content]
        if thoughts := [_text(part["thinking"], "part") for part in parts if "thinking" in part]:
            message["reasoning_content"] = "".join(thoughts)
        content = "".join(_text(p.get("text"), "part") for p in parts if "thinking" not in p)
    content = "" if content is None and calls is not None else _text(content, "content")
    return {**message, "role": role, "content": content}


def _is_structured_result(content: object) -> bool:
    if isinstance(content, list):
        return not all(isinstance(p, dict) and "text" in map(str.lower, p) for p in content)
    return isinstance(content, dict)


def _tool_call(raw: object) -> dict[str, Any]:
    """Convert a tool call to OpenAI's shape, with its arguments parsed as servers parse them."""
    call = _fold_keys(raw, "each tool call")
    if "function" not in call:
        call = {"type": "function", "function": call}
    function = _fold_keys(call["function"], "each tool call")
    function["name"] = _text(function.get("name"), "a tool's name")
    if isinstance(arguments := function.get("arguments") or function.pop("parameters", {}), str):
        parsed = parse_json(arguments)
        arguments = parsed if isinstance(parsed, dict) else arguments
    return {**call, "function": {**function, "arguments": arguments}}


def _objects(value: object, key: str) -> list[Any]:
    """Return a value as a list, parsing the JSON text that a table holds in its place."""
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
        is_column = isinstance(value, dict) and "0" in value
        hint = '; from pandas, save with orient="records"' if is_column else ""
        raise BadRow(f"{key} must be text", f"found {reprlib.repr(value)}{hint}")
    if not is_text(text := str(value)):
        raise BadRow(f"{key} holds half of a surrogate pair, which is not text")
    return text


def _found(keys: Iterable[str]) -> str:
    return f"found keys {[key[:40] for key in keys][:20]}"
