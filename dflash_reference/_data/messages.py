"""Parse chat messages of any supported spelling into OpenAI's shape."""

import json
import re
import reprlib
from collections.abc import Iterable
from typing import Any

from .cells import parse_cell
from .counts import BadRow
from .files import is_text
from .json_files import parse_json

_MEDIA = re.compile(r"(input_|output_)?(image|audio|video|file|document)s?(_url|_file)?")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_SHAREGPT_ROLES = {
    "human": "user",
    **dict.fromkeys(["gpt", "chatgpt", "model", "bing", "bard"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response", "ipython"], "tool"),
}

# Keys that `regenerate` adds to a message.
TARGET_TURN = "target_turn"  # the target's own message, in place of one that stays as history
TARGET_TOKENS = "target_tokens"

Message = dict[str, Any]


def own_turn(message: Message) -> Message:
    """Return the message that is learned at this place of a chat."""
    turn: Message = message.get(TARGET_TURN, message)
    return turn


def without_stored(message: Message) -> Message:
    return {key: message[key] for key in message if key not in (TARGET_TURN, TARGET_TOKENS)}


def parse_messages(value: object) -> list[Message]:
    if not (items := as_list(value, "messages")):
        raise BadRow("messages must be a list with at least one message")
    if all(isinstance(item, str) for item in items):
        raise BadRow("the messages have no roles", "--prompt-column takes a list of a user's turns")
    return list(map(_message, items))


def _message(raw: object) -> Message:
    message = fold_keys(raw, "each message")
    speaker = message.get("role", message.pop("from", None))
    content = message.get("content", message.pop("value", None))
    role = str(speaker).strip().lower()
    if role == "function_call":  # ShareGPT writes a call as a turn of JSON
        role, content, message["tool_calls"] = "assistant", "", content
    if (role := _SHAREGPT_ROLES.get(role, role)) not in _ROLES:
        detail = f"a message has role {reprlib.repr(speaker)}; expected one of {', '.join(_ROLES)}"
        raise BadRow("an unknown role", detail)
    calls = message.pop("tool_calls", message.pop("function_call", None))
    if calls and (calls := as_list(calls, "tool_calls")):
        message["tool_calls"] = list(map(_tool_call, calls))
    if TARGET_TURN in message:
        message[TARGET_TURN] = _message(message[TARGET_TURN])
        if not role == message[TARGET_TURN]["role"] == "assistant":
            raise BadRow(f"{TARGET_TURN} must be an assistant's message inside another")
    _refuse_media(message, role, content)
    if role == "tool" and _is_structured_result(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif isinstance(content, list):
        parts = [fold_keys(part, "each part") for part in content]
        if thoughts := [as_text(part["thinking"], "part") for part in parts if "thinking" in part]:
            message["reasoning_content"] = "".join(thoughts)
        content = "".join(_text_of_part(p) for p in parts if "thinking" not in p)
    content = "" if content is None and calls is not None else as_text(content, "content")
    return {**message, "role": role, "content": content}


def _refuse_media(message: Message, role: str, content: object) -> None:
    """Refuse a message with an image or the like, since its answer depends on what is not read."""
    kinds = [key for key, value in message.items() if value]
    for part in content if isinstance(content, list) else ():
        if isinstance(part, dict) and role != "tool":
            kinds += [str(part.get("type")), *filter(part.get, part)]
        elif isinstance(part, dict) and part.get("type") in ("image_url", "input_image"):
            kinds.append(part["type"])  # any other result of a tool is JSON, whatever it names
    if kind := next(filter(_MEDIA.fullmatch, kinds), None):
        raise BadRow("images, audio, video and files are not supported", f"a message has {kind!r}")


def _text_of_part(part: dict[str, Any]) -> str:
    if "text" not in part:
        detail = f"its type is {reprlib.repr(part.get('type'))}; {found_keys(part)}"
        raise BadRow("a part of a message has no text", detail)
    return as_text(part["text"], "part")


def _is_structured_result(content: object) -> bool:
    if isinstance(content, list):
        return not all(isinstance(p, dict) and "text" in map(str.lower, p) for p in content)
    return isinstance(content, dict)


def _tool_call(raw: object) -> dict[str, Any]:
    """Convert a tool call to OpenAI's shape, with its arguments parsed as servers parse them."""
    call = fold_keys(raw, "each tool call")
    if "function" not in call:
        call = {"type": "function", "function": call}
    function = fold_keys(call["function"], "each tool call")
    function["name"] = as_text(function.get("name"), "a tool's name")
    if isinstance(arguments := function.get("arguments") or function.pop("parameters", {}), str):
        parsed = parse_json(arguments)
        arguments = parsed if isinstance(parsed, dict) else arguments
    return {**call, "function": {**function, "arguments": arguments}}


def as_list(value: object, key: str) -> list[Any]:
    """Return a value as a list, parsing the text that a table holds in its place."""
    value = parse_cell(value) if isinstance(value, str) else value
    if isinstance(value, BadRow):
        raise BadRow(f"{key} must be a list, or one written as JSON", str(value))
    if not isinstance(value, list | dict):
        raise BadRow(f"{key} must be a list", f"found {reprlib.repr(value)}")
    return value if isinstance(value, list) else [value]


def fold_keys(value: object, what: str) -> dict[str, Any]:
    """Lower the keys' case, and drop nulls: table exports write them for unused columns."""
    if not isinstance(value, dict):
        raise BadRow(f"{what} must be a JSON object", f"found {reprlib.repr(value)}")
    present = [(key.strip().lower(), item) for key, item in value.items() if item is not None]
    if len(folded := dict(present)) < len(present):
        raise BadRow("two keys differ only in letter case or spaces", found_keys(value))
    return folded


def as_text(value: object, key: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        is_column = isinstance(value, dict) and "0" in value
        hint = '; from pandas, save with orient="records"' if is_column else ""
        raise BadRow(f"{key} must be text", f"found {reprlib.repr(value)}{hint}")
    if not is_text(text := str(value)):
        raise BadRow(f"{key} holds half of a surrogate pair, which is not text")
    return text


def found_keys(keys: Iterable[str]) -> str:
    return f"found keys {[key[:40] for key in keys][:20]}"
