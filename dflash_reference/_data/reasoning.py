"""Find and remove an answer's reasoning, which is in a field or between `<think>` tags."""

import re

from .messages import Message
from .rows import REASONING_KEYS

OPEN, CLOSE = "<think>", "</think>"
_QUOTED_TAG = re.compile(f"[ `'\"]{CLOSE}")


def has_inline_reasoning(content: str) -> bool:
    """Whether the text has a thought, which the prompt may have opened. Quoted tags are text."""
    has_closing_tag = CLOSE in content and not _QUOTED_TAG.search(content)
    return has_closing_tag or content.lstrip().startswith(OPEN)


def reasoning_of(message: Message) -> str:
    if has_inline_reasoning(message["content"]):
        return str(message["content"]).partition(CLOSE)[0].strip().removeprefix(OPEN).strip()
    return reasoning_field(message).strip()


def reasoning_field(message: Message) -> str:
    """Return the reasoning that is kept apart from the content, with the whitespace around it."""
    for key in REASONING_KEYS:
        if (text := message.get(key)) and isinstance(text, str):
            return text
    return ""


def is_empty(message: Message) -> bool:
    """Whether an answer has no text, reasoning or tool call."""
    has_text = message["content"].strip() or reasoning_field(message).strip()
    return not (has_text or "tool_calls" in message)


def without_reasoning(message: Message) -> Message:
    kept = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    if has_inline_reasoning(content := message["content"]):
        kept["content"] = content.partition(CLOSE)[2].lstrip()
    return kept
