"""Parse a row of any supported shape into a conversation."""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from .._base.errors import InputError
from .cells import parse_cell
from .counts import BadRow
from .messages import Message as Message
from .messages import as_list, as_text, fold_keys, found_keys, parse_messages

_CHAT_KEYS = ("messages", "conversations", "conversation")
_PROMPT_KEYS = ("question", "prompt", "instruction", "input")
_ANSWER_KEYS = ("answer", "response", "completion", "output")
_SYSTEM_KEYS, TOOL_KEYS = ("system", "system_prompt"), ("tools", "functions")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_PROBLEM, _SUBJECT_KEYS = "problem", ("subject", "type")  # of MATH
THINKING_MODE = "thinking_mode"  # `regenerate` stores --thinking or --no-thinking there
_USUAL_KEYS = (
    *(*_CHAT_KEYS, *_PROMPT_KEYS, *_ANSWER_KEYS, *_SYSTEM_KEYS, *TOOL_KEYS, *REASONING_KEYS),
    *("text", "context", "history", "turns", "category", THINKING_MODE, _PROBLEM, *_SUBJECT_KEYS),
)
_MESSAGES_AS_TEXT = re.compile(r"""\[\s*{\s*['"](role|content)['"]\s*:.*}\s*]""", re.DOTALL)


class _Unanswered(Message):
    """The empty message between two turns of a user, which `regenerate` replaces."""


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

    def main(self) -> set[str]:
        """List the columns of which each row needs one, in lower case."""
        given = {name.strip().lower() for name in (self.messages, self.prompt, self.text) if name}
        return given or {*_CHAT_KEYS, *_PROMPT_KEYS, "text", "turns", _PROBLEM}


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    source: str  # file and line, for errors
    tools: list[Any] | None = None
    text: str | None = None  # plain text, in place of messages
    unused_columns: Sequence[str] = ()
    category: str | None = None  # of a benchmark's prompt
    thinking: bool | None = None  # the mode in which the answers were written, if one was chosen
    is_regenerated: bool = False  # so its reasoning is the target's own

    @classmethod
    def of_prompt(cls, prompt: str) -> "Conversation":
        if not as_text(prompt, "the prompt").strip():
            raise InputError("the prompt is empty")
        return cls([{"role": "user", "content": prompt}], "the prompt")

    @property
    def prompt(self) -> list[Message]:
        """The messages that lead up to the first open answer, or else to the last answer."""
        for place, message in enumerate(self.messages):
            if isinstance(message, _Unanswered):
                return self.messages[:place]
        answered = self.messages[-1]["role"] == "assistant"
        return self.messages[:-1] if answered else self.messages

    @property
    def open_turns(self) -> int:
        """How many answers the target has to write: one for each of a benchmark's turns."""
        return 1 + sum(isinstance(message, _Unanswered) for message in self.messages)

    def answered(self, text: str) -> "Conversation":
        """Fill the first open answer between two turns, if there is one."""
        if self.open_turns == 1:
            return self
        messages = list(self.messages)
        messages[len(self.prompt)] = {"role": "assistant", "content": text}
        return dataclasses.replace(self, messages=messages)

    def with_empty_answer(self) -> "Conversation":
        """Make all messages the prompt, even if the last is an answer too."""
        messages = [*self.messages, {"role": "assistant", "content": ""}]
        return dataclasses.replace(self, messages=messages)

    @property
    def has_empty_prompt(self) -> bool:
        """Whether a chat has a blank message from the user, or none at all."""
        texts = [message["content"] for message in self.messages if message["role"] == "user"]
        return self.text is None and not (texts and all(map(str.strip, texts)))


def parse_row(raw: object, source: str, columns: Columns, need_answers: bool) -> Conversation:
    """Turn one raw row into a conversation, or raise `BadRow`. Columns left over are unused."""
    if isinstance(raw, BadRow):
        raise raw
    row = fold_keys(raw, "each row")
    if columns.response and not need_answers and columns.response.strip().lower() not in row:
        columns = dataclasses.replace(columns, response=None)
    category = as_text(str(row["category"]), "category") if _filled(row, ["category"]) else None
    if columns.messages:
        key = _column(row, columns.messages)
        messages = (_turns if key == "turns" else parse_messages)(row.pop(key))
    elif columns.prompt or columns.response:
        messages = _pair(row, columns)
    elif not columns.text and (chat := _chat_column(row)):
        messages = parse_messages(row.pop(chat))
    elif columns.text or ("text" in row and not _filled(row, _PROMPT_KEYS + _ANSWER_KEYS)):
        text = as_text(row.pop(_column(row, columns.text or "text")), "text")
        return Conversation([], source, text=text, unused_columns=_unused(row), category=category)
    elif _looks_like_json(row.get("turns")) and not _filled(row, _PROMPT_KEYS):
        messages = _turns(row.pop("turns"))
    elif _PROBLEM in row and not need_answers and not _filled(row, _PROMPT_KEYS):
        # Only as a prompt: its `answer` is a bare result, which is nothing to train on.
        messages = _pair(row, Columns(prompt=_PROBLEM))
        if not category and (keys := _filled(row, _SUBJECT_KEYS)):
            category = as_text(str(row[keys[0]]), keys[0])
    else:
        messages = _pair(row, columns)

    if messages[0]["role"] == "assistant":
        raise BadRow("the first message is the assistant's, so it has no prompt")
    roles = [message["role"] for message in messages if not isinstance(message, _Unanswered)]
    if need_answers and "assistant" not in roles:
        detail = (
            "have the target write one with `dflash-reference regenerate`, add an assistant "
            f"message or one of {', '.join(_ANSWER_KEYS)}, or give --response-column"
        )
        raise BadRow("no answer", detail)
    if not row:
        return Conversation(messages, source)
    if messages[0]["role"] != "system" and (keys := _filled(row, _SYSTEM_KEYS)):
        messages.insert(0, {"role": "system", "content": as_text(row.pop(keys[0]), keys[0])})
    keys = [key for key in TOOL_KEYS if _looks_like_json(row.get(key))]
    tools = as_list(row.pop(keys[0]), keys[0]) if keys else None
    thinking = row.pop(THINKING_MODE) if isinstance(row.get(THINKING_MODE), bool) else None
    origin = thinking, isinstance(row.get("row"), int)
    return Conversation(messages, source, tools or None, None, _unused(row), category, *origin)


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
        raise BadRow(f"no column {name!r}", found_keys(row))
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
        reason = "no prompt" if answers or row.keys() & _CHAT_KEYS else "no known column"
        raise BadRow(reason, f"expected {expected}; {found_keys(row)}. {flags} name others")
    if prompts == ["instruction"] and not columns.prompt:  # Dolly's has two parts
        prompts += _filled(row, ["context"])
    messages = _history(row) if "history" in row else []
    if all(_MESSAGES_AS_TEXT.fullmatch(str(row[key])) for key in prompts + answers):
        row |= {key: as_list(row[key], key) for key in prompts + answers}
    for role, keys in (("user", prompts), ("assistant", answers)):
        if len(keys) == 1 and role == "user" and _is_list(row, keys[0]):
            messages += _turns(row[keys[0]])
            if answers and any(isinstance(message, _Unanswered) for message in messages):
                raise BadRow("several turns have one answer", "write the row as messages")
        elif len(keys) == 1 and isinstance(row[keys[0]], list):
            messages += parse_messages(row[keys[0]])
        elif keys:
            parts = [as_text(row[key], key) for key in keys]
            messages.append({"role": role, "content": "\n\n".join(parts)})
    for key in prompts + answers:
        row.pop(key, None)
    for key in REASONING_KEYS if answers and row else ():
        if isinstance(row.get(key), str):
            messages[-1][key] = row.pop(key)
    return messages


def _is_list(row: dict[str, Any], key: str) -> bool:
    """Tell whether a prompt is a list. In a column other than `turns`, text stays text."""
    return isinstance(row[key], list) or (key == "turns" and _looks_like_json(row[key]))


def _turns(value: object) -> list[Message]:
    """Parse messages, or MT-Bench's list of a user's turns, each of which waits for an answer."""
    items = as_list(value, "turns")
    texts = [
        item["content"] if isinstance(item, dict) and list(item) == ["content"] else item
        for item in items
    ]
    if not texts or any(isinstance(text, dict) for text in texts):
        return parse_messages(items)
    asked = [{"role": "user", "content": as_text(text, "turns")} for text in texts]
    pairs = ((turn, _Unanswered(role="assistant", content="")) for turn in asked)
    return [message for pair in pairs for message in pair][:-1]


def _history(row: dict[str, Any]) -> list[Message]:
    """Parse LLaMA-Factory's earlier pairs. A column of another shape stays unused."""
    pairs = parse_cell(row["history"]) if isinstance(row["history"], str) else row["history"]
    if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        return []
    del row["history"]
    return [
        {"role": role, "content": as_text(text, "history")}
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
