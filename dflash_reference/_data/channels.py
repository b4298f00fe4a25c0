"""Answers in channels, as gpt-oss and Gemma 4 write them.

Their templates refuse or strip the text that the model wrote, and want it parsed into fields.
"""

import re
from typing import Protocol

from .messages import Message, parse_messages
from .reasoning import reasoning_field, reasoning_of


class Channels(Protocol):
    marker: str  # which the template contains
    final_stop: str  # the token that ends an answer
    call_stop: str  # the one that ends a tool call

    def is_raw(self, text: str) -> bool:
        """Whether this is the text as the model wrote it, with its channels unparsed."""

    def parse(self, text: str) -> Message:
        """Split raw text, which may be cut off anywhere, into a message's fields."""

    def ends_in_call(self, text: str) -> bool:
        """Whether the last thing in this raw text is a tool call."""

    def for_template(self, message: Message) -> Message:
        """Adapt a parsed answer to what the template accepts in a chat's history."""

    def turn_start(self, prompt: str) -> str:
        """Return the prompt without any thought that it opens or closes."""

    def skips_thought(self, prompt: str) -> bool:
        """Whether the prompt has closed the thought already."""

    def opening(self, prompt: str, message: Message) -> str:
        """Return what the model writes before a message's tool calls, or else its content."""


class Harmony(Channels):
    """gpt-oss writes a turn as several messages, each with a header that names its channel."""

    marker = "<|channel|>"
    final_stop, call_stop = "<|return|>", "<|call|>"
    _START = re.compile(r"\s*(to=[^\s<]+\s*)?<\|channel\|>")
    _BETWEEN = re.compile(r"<\|(?:start|end|call|return)\|>")
    _RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")

    def is_raw(self, text: str) -> bool:
        return bool(self._START.match(text))

    def parse(self, text: str) -> Message:
        thoughts, contents, calls = [], [], []
        for header, body in self._parts(text):
            if recipient := self._RECIPIENT.search(header):
                calls.append({"name": recipient[1], "arguments": body})
            elif "analysis" in header:
                thoughts.append(body)
            else:
                contents.append(body)
        return _message("\n\n".join(contents), "\n\n".join(thoughts), tool_calls=calls)

    def ends_in_call(self, text: str) -> bool:
        header, _ = [("", ""), *self._parts(text)][-1]
        return bool(self._RECIPIENT.search(header))

    def for_template(self, message: Message) -> Message:
        if "tool_calls" in message and message["content"] and message.get("thinking"):
            both = f"{message['thinking']}\n\n{message['content']}"  # it has room for only one
            return {**message, "content": "", "thinking": both, "reasoning_content": both}
        return message

    def turn_start(self, prompt: str) -> str:
        return prompt

    def skips_thought(self, prompt: str) -> bool:
        return False

    def opening(self, prompt: str, message: Message) -> str:
        texts = [reasoning_of(message), message["content"] if "tool_calls" in message else ""]
        return "".join(
            f"<|channel|>{channel}<|message|>{text}<|end|><|start|>assistant"
            for channel, text in zip(("analysis", "commentary"), filter(None, texts), strict=False)
        )

    def _parts(self, text: str) -> list[tuple[str, str]]:
        parts = (each.rpartition("<|message|>") for each in self._BETWEEN.split(text))
        return [(header, body) for header, found, body in parts if found]


class ThoughtChannel(Channels):
    """Gemma 4 starts a turn with a thought, and ends its calls with the start of their result."""

    marker = "<channel|>"
    final_stop, call_stop = "<turn|>", "<|tool_response>"
    _OPEN, _CLOSE = "<|channel>thought\n", "<channel|>"
    _THOUGHT = re.compile(r"(?s)(?:<\|channel>(?:thought\n?)?)?(.*?)(?:<channel\|>|\Z)")

    def is_raw(self, text: str) -> bool:
        return "<|channel>" in text or self._CLOSE in text or self.ends_in_call(text)

    def parse(self, text: str) -> Message:
        thought = self._THOUGHT.match(text.lstrip())
        if not thought or not (thought[0].startswith("<|channel>") or self._CLOSE in thought[0]):
            return _message(text, "")
        return _message(thought.string[thought.end() :], thought[1])

    def ends_in_call(self, text: str) -> bool:
        return text.rstrip().endswith("<tool_call|>")

    def for_template(self, message: Message) -> Message:
        return message

    def turn_start(self, prompt: str) -> str:
        return prompt.removesuffix(self._CLOSE).removesuffix(self._OPEN)

    def skips_thought(self, prompt: str) -> bool:
        return prompt.endswith(self._CLOSE)

    def opening(self, prompt: str, message: Message) -> str:
        is_open, thought = prompt.endswith(self._OPEN), reasoning_field(message).lstrip()
        if thought and "tool_calls" in message:  # the only thought that the template spells
            thought = thought.rstrip() + "\n"
        if thought or is_open:
            thought = ("" if is_open else self._OPEN) + thought + self._CLOSE
        return thought + (message["content"] if "tool_calls" in message else "")


def channels_of(template: str) -> Channels | None:
    return next((each for each in (Harmony(), ThoughtChannel()) if each.marker in template), None)


def _message(content: str, reasoning: str, **more: object) -> Message:
    fields = {"role": "assistant", "content": content, "reasoning_content": reasoning or None}
    return parse_messages([fields | more])[0]
