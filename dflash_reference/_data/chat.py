"""The target's chat template and tokenizer, used so that each answer follows serving's prompt."""

import functools
import json
import logging
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from .._base.errors import InputError, one_line
from .counts import BadRow
from .files import NOT_TEXT, is_text
from .messages import Message
from .rows import REASONING_KEYS, Conversation

_log = logging.getLogger(__name__)

CUT_OFF = {"finish_reason": "length"}  # marks an answer that the target did not end itself
THINKING_SWITCHES = ("enable_thinking", "thinking")  # families differ in what they call it
_PLACEHOLDER = "\ue000answer\ue000"  # private-use characters, which no template writes
_OPEN, _CLOSE = "<think>", "</think>"
_QUOTED_TAG = re.compile(f"[ `'\"]{_CLOSE}")
_SHORTEST_CHAT = [{"role": "user", "content": "?"}]
_HEADER_CHARACTERS = 12
_MOST_TEXT_PROMPT_TOKENS = 512


class Turn(NamedTuple):
    prompt: str | None  # None for plain text, all of which is learned
    answer: str
    changes: Sequence[str] = ()  # what the row has, and this lacks


class ChatFormat:
    def __init__(self, tokenizer: Any, thinking: bool | None = None) -> None:
        self.tokenizer, self.thinking = tokenizer, thinking
        self._template = str(tokenizer.chat_template or "")
        self._switches = {} if thinking is None else dict.fromkeys(THINKING_SWITCHES, thinking)
        if not self._template:
            _log.warning(
                "The target has no chat template, so each message is a plain line of text."
            )
        if self._switches and "thinking" not in self._template:
            _log.warning("The chat template has no switch for thinking, so prompts stay the same.")

    def prompt_ids(self, conversation: Conversation) -> list[int]:
        """Encode what leads up to the last answer, or the first half of plain text."""
        if conversation.text is not None:
            (ids,) = self._encode([conversation.text], special=True)
            ids = ids[: min((len(ids) + 1) // 2, _MOST_TEXT_PROMPT_TOKENS)]
        else:
            messages = list(map(self._as_served, conversation.prompt))
            try:
                text = self._render(messages, conversation.tools, to_answer=True)
            except BadRow as error:
                raise InputError(f"{conversation.source}: {error}") from None
            (ids,) = self._encode([text], special=not self._template)
        if not ids:
            raise InputError(f"{conversation.source}: the prompt is empty")
        return ids

    def turns(self, conversation: Conversation) -> Iterator[Turn]:
        """Yield each of the assistant's turns. This needs no generation markers in the template."""
        if conversation.text is not None:
            yield Turn(None, conversation.text)
        messages, tools = list(map(self._as_served, conversation.messages)), conversation.tools
        answers = [place for place, each in enumerate(messages) if each["role"] == "assistant"]
        checked = 0
        for place in answers:
            if _is_learned(message := messages[place]):
                prompt = self._render(messages[:place], tools, to_answer=True)
                answer = self._answer(prompt, messages[:place], message, tools)
                if CUT_OFF.items() <= message.items():
                    answer = self._without_ending(prompt, answer, message)
                changes = list(_left_out(conversation.messages[place], answer))
                changes += _left_out_of_prompt(messages[checked:place], prompt)
                if tools and "tools" not in self._template:
                    changes.append("the chat template does not write the list of tools")
                if not checked and not all(_is_learned(messages[each]) for each in answers):
                    changes.append("a turn that is empty, or has weight 0, is not learned")
                checked = place
                yield Turn(prompt, answer, changes)

    def shared_start(self, earlier: str, earlier_ids: list[int], prompt: str) -> tuple[int, int]:
        """Count the characters and tokens of an earlier prompt that need not be encoded again.

        No token spans a special one, so they end where the earlier prompt's last turn does.
        """
        stop, token = self._end_of_turn[0], self._end_of_turn_id
        cut = earlier.rfind(stop) if stop else -1
        is_shared = cut > 0 and prompt.startswith(earlier[: cut + len(stop)])
        if not is_shared or earlier_ids.count(token) != earlier.count(stop):
            return 0, 0
        return cut, len(earlier_ids) - 1 - earlier_ids[::-1].index(token)

    def encode(self, turns: Sequence[Turn]) -> Iterator[tuple[list[int], list[int]]]:
        """Encode each turn's prompt and answer. The tokenizer spreads a batch over the cores."""
        chats = [(prompt, answer) for prompt, answer, _ in turns if prompt is not None]
        special = not self._template  # a template writes its own special tokens
        prompts = self._encode([prompt for prompt, _ in chats], special)
        answers = self._encode([answer for _, answer in chats], special=False)
        if self._marks_start_of_text:
            heads = self._encode([prompt for prompt, _ in chats], False) if special else prompts
            for place, whole in enumerate(self._encode(list(map("".join, chats)), special=False)):
                if whole[: len(heads[place])] == heads[place]:
                    answers[place] = whole[len(heads[place]) :]
        pairs = zip(prompts, answers, strict=True)
        texts = iter(self._encode([turn.answer for turn in turns if turn.prompt is None], True))
        for turn in turns:
            yield ((ids := next(texts))[:1], ids[1:]) if turn.prompt is None else next(pairs)

    def _as_served(self, message: Message) -> Message:
        if message["role"] != "assistant" or not (reasoning := _reasoning(message)):
            return message
        if self.thinking is False:
            return _without_reasoning(message)
        if _has_inline_reasoning(message["content"]):
            return message
        return {**message, "reasoning_content": reasoning, "thinking": reasoning}

    def _answer(self, prompt: str, before: list[Message], message: Message, tools: Any) -> str:
        """Return what the target would write after `prompt`, through the end of its turn."""
        if prompt.rstrip().endswith(_CLOSE):  # thinking is off by the template's own default
            message = _without_reasoning(message)
        content = message["content"]
        if not self._template:
            return str(content + (self.tokenizer.eos_token or ""))
        is_open, is_inline = prompt.rstrip().endswith(_OPEN), _has_inline_reasoning(content)
        if is_inline and _CLOSE not in content:  # it was cut off in mid-thought
            return _reasoning(message) if is_open else str(content)
        whole, reasoning = self._render([*before, message], tools, False), _reasoning(message)
        is_prefix = whole.startswith(prompt)
        answer = whole[len(prompt) :] if is_prefix else self._first_answer(prompt, message, tools)
        if answer is None or (reasoning not in answer and (is_open or is_inline)):
            # The template writes a past turn otherwise than it starts a new one.
            marked = self._render([*before, {**message, "content": _PLACEHOLDER}], tools, False)
            _, found, ending = marked.partition(_PLACEHOLDER)
            if is_open and is_inline:
                content = content.lstrip().removeprefix(_OPEN).lstrip()
            elif is_open:
                content = f"{reasoning}\n{_CLOSE}\n\n{content}"
            if found:
                answer = content + ending
            elif "tool_calls" in message:  # which some templates write in place of the content
                answer = _after_shared_start(whole, prompt)
            else:
                answer = content + (self.tokenizer.eos_token or "")
        return answer.removesuffix(self._end_of_turn[1]).rstrip()

    def _without_ending(self, prompt: str, answer: str, message: Message) -> str:
        """Trim a cut-off answer to what was written: it closes no thought or turn."""
        content, reasoning = _without_reasoning(message)["content"].strip(), _reasoning(message)
        if prompt.rstrip().endswith(_OPEN) and not reasoning and _CLOSE not in message["content"]:
            return str(message["content"])  # the thought that the prompt opened
        stop = self._end_of_turn[0] or self.tokenizer.eos_token or ""
        answer, last = answer.removesuffix(stop), content or reasoning
        if "tool_calls" in message or last not in answer:
            return answer
        return answer[: answer.rfind(last) + len(last)]

    def _first_answer(self, prompt: str, message: Message, tools: Any) -> str | None:
        """Render the turn as if it were the first, for templates that rewrite earlier ones."""
        try:
            start = self._render(_SHORTEST_CHAT, tools, to_answer=True)
            whole = self._render([*_SHORTEST_CHAT, message], tools, to_answer=False)
        except BadRow:
            return None
        fits = whole.startswith(start) and prompt.endswith(start[-_HEADER_CHARACTERS:])
        return whole[len(start) :] if fits else None

    @functools.cached_property
    def _end_of_turn(self) -> tuple[str, str]:
        """The end-of-turn token, and what follows it but is never generated, such as a header."""
        messages = [*_SHORTEST_CHAT, {"role": "assistant", "content": _PLACEHOLDER}]
        try:
            ending = self._render(messages, None, to_answer=False).partition(_PLACEHOLDER)[2]
        except BadRow:
            return "", ""
        added = self.tokenizer.added_tokens_decoder.values()
        specials = {token.content for token in added if token.special and token.content in ending}
        likely = {s for s in specials if s == self.tokenizer.eos_token or f"{s}\n" in ending}
        stop = min(likely or specials, key=ending.index, default="")
        return stop, ending.partition(stop)[2] if stop else ""

    @functools.cached_property
    def _end_of_turn_id(self) -> int:
        return int(self.tokenizer.convert_tokens_to_ids(self._end_of_turn[0]) or 0)

    @functools.cached_property
    def _marks_start_of_text(self) -> bool:
        """Whether each text gets a leading space (SentencePiece), which an answer must lack."""
        first, second, both = self._encode(["\n", "a", "\na"], special=False)
        return first + second != both

    def _render(self, messages: list[Message], tools: Any, to_answer: bool) -> str:
        if not self._template:
            return "".join(message["content"] + "\n" for message in messages)
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages, tools, tokenize=False, add_generation_prompt=to_answer, **self._switches
            )
        except ImportError:
            raise
        except Exception as error:  # a template is a program, and fails in all of Python's ways
            raise BadRow("the chat template failed", one_line(error)) from None
        if not is_text(text):
            raise BadRow(NOT_TEXT)
        return text

    def _encode(self, texts: list[str], special: bool) -> list[list[int]]:
        if not texts:
            return []
        ids: list[list[int]] = self.tokenizer(
            texts, add_special_tokens=special, return_attention_mask=False, verbose=False
        )["input_ids"]
        return ids


def _is_learned(message: Message) -> bool:
    """Whether a turn is trained on. OpenAI's format gives weight 0 to one that is only context."""
    is_empty = not (message["content"].strip() or _reasoning(message) or "tool_calls" in message)
    return message.get("weight") != 0 and not is_empty


def _has_inline_reasoning(content: str) -> bool:
    """Whether the text has a thought, which the prompt may have opened. Quoted tags are text."""
    has_closing_tag = _CLOSE in content and not _QUOTED_TAG.search(content)
    return has_closing_tag or content.lstrip().startswith(_OPEN)


def _reasoning(message: Message) -> str:
    if _has_inline_reasoning(message["content"]):
        return str(message["content"]).partition(_CLOSE)[0].strip().removeprefix(_OPEN).strip()
    fields = (message.get(key) for key in REASONING_KEYS)
    return next((text.strip() for text in fields if text and isinstance(text, str)), "")


def _without_reasoning(message: Message) -> Message:
    kept = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    if _has_inline_reasoning(content := message["content"]):
        kept["content"] = content.partition(_CLOSE)[2].lstrip()
    return kept


def _after_shared_start(whole: str, prompt: str) -> str:
    """Return `whole` from the end of the turn's header, which is what `prompt` ends with."""
    header = re.sub(rf"({_OPEN}|{_CLOSE}|\s)*$", "", prompt[-200:])[-16:]
    return whole.rpartition(header)[2]


def _left_out(message: Message, answer: str) -> Iterator[str]:
    if _reasoning(message) not in answer:
        yield "reasoning is left out, by --no-thinking or by the chat template"
    if any(call["function"]["name"] not in answer for call in message.get("tool_calls", ())):
        yield "the chat template does not write tool calls"
    if _without_reasoning(message)["content"].strip() not in answer:
        yield "the chat template rewrites or omits the text of an answer"


def _left_out_of_prompt(messages: list[Message], prompt: str) -> Iterator[str]:
    for message in messages:
        text, role = message["content"].strip(), message["role"]
        if role == "assistant" or text in prompt:
            continue
        if json.dumps(text, ensure_ascii=False)[1:-1] not in prompt:  # as tool results may be
            yield f"the chat template rewrites or omits a {role} message"
