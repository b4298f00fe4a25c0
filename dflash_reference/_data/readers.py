"""JSONL rows to conversations."""

import itertools
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._errors import InputError

MAX_ROW_CHARACTERS = 4_000_000
_PROMPT_KEYS = ("question", "prompt", "instruction", "input")
_ANSWER_KEYS = ("answer", "response", "completion", "output")
_ROLES = ("system", "developer", "user", "assistant", "tool")

Message = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    source: str  # file and line, for errors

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


def read_conversations(path: str | Path, *, need_answers: bool) -> Iterator[Conversation]:
    """Stream the file's conversations. A malformed row is an `InputError` when it is reached.

    The first is read at once, so that a wrong file is refused before anything slow happens.
    """
    conversations = _conversations(path, need_answers)
    if (first := next(conversations, None)) is None:
        raise InputError(f"{path} has no rows")
    return itertools.chain([first], conversations)


def _conversations(path: str | Path, need_answers: bool) -> Iterator[Conversation]:
    for number, line in enumerate(_lines(Path(os.path.expanduser(path))), start=1):
        if line.isspace() and len(line) <= MAX_ROW_CHARACTERS:
            continue
        source = f"{path}, line {number}"
        try:
            messages = _parse_row(line)
            if need_answers and all(message["role"] != "assistant" for message in messages):
                raise InputError(f"no answer: add an assistant message or {_either(_ANSWER_KEYS)}")
        except InputError as error:
            raise InputError(f"{source}: {error}") from None
        yield Conversation(messages, source)


def _lines(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            while line := file.readline(MAX_ROW_CHARACTERS + 1):
                yield line
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8 JSONL") from None


def _parse_row(line: str) -> list[Message]:
    if len(line) > MAX_ROW_CHARACTERS:
        raise InputError(f"the row is longer than {MAX_ROW_CHARACTERS:,} characters")
    try:
        # Table exports write NaN for an empty cell.
        parsed = json.loads(line, parse_constant=lambda _: None)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "a number too long, or nesting too deep")
        raise InputError(f"not valid JSON ({cause}): expected one JSON object per line") from None
    row = _fold_keys(parsed, "each line")
    if "messages" not in row:
        return _pair_to_messages(row)
    if not isinstance(row["messages"], list) or not row["messages"]:
        raise InputError("messages must be a list with at least one message")
    messages = list(map(_parse_message, row["messages"]))
    if messages[0]["role"] == "assistant":
        raise InputError("the first message is the assistant's, so it has no prompt")
    return messages


def _pair_to_messages(row: dict[str, Any]) -> list[Message]:
    prompts = [key for key in _PROMPT_KEYS if key in row]
    answers = [key for key in _ANSWER_KEYS if key in row]
    if not prompts:
        raise InputError(f"expected messages or {_either(_PROMPT_KEYS)}; found keys {list(row)}")
    for keys in (prompts, answers):
        if len(keys) > 1 and keys != ["instruction", "input"]:  # Alpaca's prompt has two parts
            raise InputError(f"both {keys[0]} and {keys[1]} are present: keep the one to use")
    turns = [
        ("system", _text(row.get("system", ""), "system")),
        ("user", "\n\n".join(filter(None, (_text(row[key], key) for key in prompts)))),
        *(("assistant", _text(row[key], key)) for key in answers),
    ]
    return [{"role": role, "content": text} for role, text in turns if text or role != "system"]


def _parse_message(raw: object) -> Message:
    message = _fold_keys(raw, "each message")
    role = str(message.get("role")).strip().lower()
    if role not in _ROLES:
        raise InputError(f"a message has role {message.get('role')!r}; expected {_either(_ROLES)}")
    content = message.get("content", "" if "tool_calls" in message else None)
    if isinstance(content, list):
        content = "".join(
            _text(_fold_keys(part, "each part").get("text"), "part") for part in content
        )
    return {**message, "role": role, "content": _text(content, "content")}


def _fold_keys(value: object, what: str) -> dict[str, Any]:
    """Lower the keys' case, and drop nulls: table exports write them for unused columns."""
    if not isinstance(value, dict):
        raise InputError(f"{what} must be a JSON object, not {type(value).__name__}")
    present = [(key.strip().lower(), item) for key, item in value.items() if item is not None]
    if len(folded := dict(present)) < len(present):
        raise InputError(f"two keys differ only in letter case or spaces: {list(value)}")
    return folded


def _text(value: object, key: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise InputError(f"{key} must be text, not {json.dumps(value)[:40]}")
    try:
        str(value).encode()
    except UnicodeEncodeError:
        raise InputError(f"{key} holds half of a surrogate pair, which is not text") from None
    return str(value)


def _either(names: tuple[str, ...]) -> str:
    return f"one of {', '.join(names)}"
