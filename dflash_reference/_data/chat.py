"""The target's chat template, used so that each answer follows serving's prompt."""

import contextlib
import copy
import functools
import hashlib
import json
import logging
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from .._base.errors import InputError, one_line
from . import stored_tokens
from .call_forms import other_forms
from .channels import channels_of
from .counts import BadRow
from .encoder import Encoder
from .files import NOT_TEXT, is_text
from .messages import Message, own_turn, without_stored
from .prompts import Prompt, render_prompts
from .reasoning import (
    CLOSE,
    OPEN,
    has_inline_reasoning,
    is_empty,
    reasoning_field,
    reasoning_of,
    without_reasoning,
)
from .rows import Conversation

_log = logging.getLogger(__name__)

CUT_OFF = {"finish_reason": "length"}  # marks an answer that the target did not end itself
THINKING_SWITCHES = ("enable_thinking", "thinking")  # families differ in what they call it
_PLACEHOLDER = "\ue000answer\ue000"  # private-use characters, which no template writes
_THOUGHT_TAGS = {OPEN, CLOSE, "[THINK]", "[/THINK]"}
_SHORTEST_CHAT = [{"role": "user", "content": "?"}]
_HEADER_CHARACTERS = 12
_MOST_TEXT_PROMPT_TOKENS = 512


class Turn(NamedTuple):
    kept: int  # characters of the previous turn's prompt, with which this one's starts
    prompt: str  # the rest of it
    answer: str
    changes: Sequence[str]  # what the row has, and this lacks


class ChatFormat:
    def __init__(
        self, tokenizer: Any, thinking: bool | None = None, vocab_size: int | None = None
    ) -> None:
        """`vocab_size` is the number of the target's embedding rows."""
        self.tokenizer, self.thinking, self._vocab_size = tokenizer, thinking, vocab_size
        self._drops_reasoning = thinking is False
        self._template = str(tokenizer.chat_template or "")
        self._channels = channels_of(self._template)
        self.encoder = Encoder(tokenizer, adds_special_tokens=not self._template)
        self._other_modes: dict[bool | None, ChatFormat] = {}
        if not self._template:
            _log.warning(
                "The target has no chat template, so each message is a plain line of text."
            )
        if thinking is not None and "thinking" not in self._template:
            _log.warning("The chat template has no switch for thinking, so prompts stay the same.")

    def prompt_ids(self, conversation: Conversation) -> list[int]:
        """Encode what leads up to the last answer, or the first half of plain text."""
        try:
            if conversation.text is not None:
                (ids,) = self.encoder.plain_texts([conversation.text])
                ids = ids[: min((len(ids) + 1) // 2, _MOST_TEXT_PROMPT_TOKENS)]
            else:
                messages = list(map(self._as_history, conversation.prompt))
                (ids,) = self.encoder.prompts([self._render(messages, conversation.tools, True)])
            if not ids:
                raise BadRow("the prompt is empty")
            self.check_ids(ids)
        except BadRow as error:
            raise InputError(f"{conversation.source}: {error}") from None
        return ids

    def check_ids(self, ids: Sequence[int]) -> None:
        """Raise `BadRow` for a token that the tokenizer has, and the model lacks."""
        if self._vocab_size and (highest := max(ids, default=0)) >= self._vocab_size:
            token = self.tokenizer.convert_ids_to_tokens(highest)
            detail = f"{token!r} has id {highest}, and there are {self._vocab_size} rows"
            raise BadRow("a token has no row in the target's embedding", detail)

    def as_answer(
        self, history: Conversation, prompt_ids: list[int], ids: list[int], stop: int | None
    ) -> Message:
        """Turn generated ids into a message that keeps them. Without `stop`, they were cut off."""
        text = self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        if stop is None:  # perhaps between the bytes of one character
            text = text.rstrip("\N{REPLACEMENT CHARACTER}")
        answer = {"role": "assistant", "content": text}
        parsed = self._parsed(answer)
        if not is_empty(parsed) and is_text(json.dumps(parsed, ensure_ascii=False)):
            answer = parsed
        ids = ids if stop is None else [*ids, stop]
        return stored_tokens.store(self._fingerprint, history, answer, prompt_ids, ids)

    def stop_after(self, text: str) -> str:
        """Return the token with which the target ends this answer, for a server that omits it."""
        if self._channels and self._channels.ends_in_call(text):
            return self._channels.call_stop
        usual = self._channels.final_stop if self._channels else self.tokenizer.eos_token
        return self._end_of_turn[0] or usual or ""

    @property
    def end_of_turn_token(self) -> int | None:
        """The special token with which the template ends an answer."""
        stop = self._end_of_turn[0]
        return int(self.tokenizer.convert_tokens_to_ids(stop)) if stop else None

    def stored(self, conversation: Conversation) -> stored_tokens.Stored:
        """Return the turns whose token ids are stored, as far as those can be used."""
        if not stored_tokens.has_stored(conversation):
            return stored_tokens.Stored([], set(), [])
        if self.thinking not in (None, conversation.thinking) and (
            (self._drops_reasoning and self._has_reasoning(conversation))
            or self._start != self._in_mode(conversation.thinking)._start
        ):
            problem = "an answer's token ids are of another thinking mode"
            return stored_tokens.Stored([], set(), [problem])
        return stored_tokens.load(self._fingerprint, conversation)

    def turns(self, conversation: Conversation, known: Collection[int] = ()) -> Iterator[Turn]:
        """Yield the assistant's turns, except those at `known` places among the messages.

        This needs no generation markers in the template.
        """
        answers = {
            place: answer
            for place, message in enumerate(conversation.messages)
            if place not in known and _is_learned(answer := own_turn(message))
        }
        if not answers:
            return
        chat, tools = self._mode_for(conversation, answers.values()), conversation.tools
        messages, checked = list(map(chat._as_history, conversation.messages)), 0
        render = functools.partial(chat._render, tools=tools, to_answer=True)
        for place, prompt in zip(
            answers, render_prompts(render, messages, list(answers)), strict=True
        ):
            text, changes = chat._learned(prompt, answers[place], conversation)
            changes += _left_out_of_prompt(messages[checked:place], prompt.window_text)
            if chat.thinking not in (self.thinking, conversation.thinking):
                changes.append("an answer has reasoning, so the prompts are those of --thinking")
            checked = place
            yield Turn(prompt.kept, prompt.rest, text, changes)

    def changes(self, conversation: Conversation, known: Collection[int]) -> Iterator[str]:
        """Name what is not learned as the row has it, apart from what each turn names."""
        if conversation.tools and "tools" not in self._template:
            yield "the chat template does not write the list of tools"
        texts = [conversation.text or ""]
        for place, message in enumerate(map(own_turn, conversation.messages)):
            text = message["content"]
            if message["role"] == "assistant":
                if place in known:
                    continue
                if not _is_learned(message):
                    yield "a turn that is empty, or has weight 0, is not learned"
                if (text := self._without_stop(text)) != message["content"]:
                    yield "an answer ends in an end-of-turn token, which is not doubled"
                if self._channels and self._channels.is_raw(text):
                    continue
            texts += [text, reasoning_field(message)]
            if "tool_calls" in message:
                texts.append(str(message["tool_calls"]))
        for token in self.encoder.special_tokens_in("\n".join(texts)):
            if token not in _THOUGHT_TAGS:
                yield f"the text spells a special token, and is encoded as that token: {token}"
                return

    def _has_reasoning(self, conversation: Conversation) -> bool:
        answers = [each for each in conversation.messages if each["role"] == "assistant"]
        return any(reasoning_of(self._parsed(each)) for each in [*answers, *map(own_turn, answers)])

    def _mode_for(self, conversation: Conversation, answers: Collection[Message]) -> "ChatFormat":
        """Choose the thinking mode in which the answers were written, unless one is given."""
        if conversation.thinking is not None and self.thinking in (None, conversation.thinking):
            return self._in_mode(conversation.thinking)
        if self.thinking is None and self._channels and self._channels.skips_thought(self._start):
            thoughts = (reasoning_field(self._parsed(answer)).strip() for answer in answers)
            return self._in_mode(True) if any(thoughts) else self
        return self

    def _in_mode(self, thinking: bool | None) -> "ChatFormat":
        """Return the format of a row's own mode, in which all that the target wrote is learned."""
        if thinking not in self._other_modes:
            other = self._other_modes[thinking] = copy.copy(self)
            other.thinking, other._drops_reasoning = thinking, False
            vars(other).pop("_start", None)
        return self._other_modes[thinking]

    def _as_history(self, message: Message) -> Message:
        if message["role"] != "assistant":
            return message
        message = self._in_fields(message, drops_reasoning=self.thinking is False)
        return self._channels.for_template(message) if self._channels else message

    def _in_fields(self, message: Message, drops_reasoning: bool) -> Message:
        """Return an answer as a server would hand it to the template."""
        content = self._without_stop(message["content"])
        message = self._parsed(without_stored(message) | {"content": content})
        if not (reasoning := reasoning_of(message)):
            return message
        if drops_reasoning:
            return without_reasoning(message)
        if has_inline_reasoning(message["content"]):
            return message
        return {**message, "reasoning_content": reasoning, "thinking": reasoning}

    def _parsed(self, message: Message) -> Message:
        if self._channels and self._channels.is_raw(message["content"]):
            return message | self._channels.parse(message["content"])
        return message

    def _without_stop(self, text: str) -> str:
        """Remove end-of-turn tokens that a server left at the end: the template writes one."""
        while stop := next(filter(text.rstrip().endswith, self._stops), None):
            text = text.rstrip().removesuffix(stop)
        return text

    def _learned(self, prompt: Prompt, given: Message, row: Conversation) -> tuple[str, list[str]]:
        """Return what the target would write after the prompt, and what that lacks."""
        start, channels = prompt.window_text, self._channels
        is_cut = CUT_OFF.items() <= given.items()
        # Thinking may be off by the template's own default.
        is_off = start.rstrip().endswith(CLOSE) or bool(channels and channels.skips_thought(start))
        message = self._in_fields(given, drops_reasoning=self._drops_reasoning or is_off)
        text = self._without_stop(given["content"])
        is_raw = channels and channels.is_raw(text) and "tool_calls" not in given
        given = self._parsed({**given, "content": text})
        if channels and is_raw and reasoning_of(given) == reasoning_of(message):
            return text + ("" if is_cut else self.stop_after(text)), []
        answer = self._in_channels(start, message, row.tools)
        answer = answer or self._answer(start, prompt.window, message, row)
        if is_cut:
            answer = self._without_ending(start, answer, message)
        return answer, list(_left_out(given, answer))

    def _in_channels(self, prompt: str, message: Message, tools: Any) -> str | None:
        """Write the channels that the template would drop or misplace, and render the rest."""
        if not self._channels or has_inline_reasoning(message["content"]):
            return None
        rest = without_reasoning(message) | ({"content": ""} if "tool_calls" in message else {})
        start = self._channels.turn_start(self._render(_SHORTEST_CHAT, tools, to_answer=True))
        whole = self._render([*_SHORTEST_CHAT, rest], tools, to_answer=False)
        if not whole.startswith(start):
            return None
        answer = self._channels.opening(prompt, message) + whole[len(start) :]
        return answer.removesuffix(self._end_of_turn[1]).rstrip()

    def _answer(
        self, prompt: str, before: list[Message], message: Message, row: Conversation
    ) -> str:
        """Return what the target would write after `prompt`, through the end of its turn."""
        content, tools = message["content"], row.tools
        if not self._template:
            return str(content + (self.tokenizer.eos_token or ""))
        is_open, is_inline = prompt.rstrip().endswith(OPEN), has_inline_reasoning(content)
        if is_inline and CLOSE not in content:  # it was cut off in mid-thought
            return reasoning_of(message) if is_open else str(content)
        whole, reasoning = self._render([*before, message], tools, False), reasoning_of(message)
        is_prefix = whole.startswith(prompt)
        answer = whole[len(prompt) :] if is_prefix else self._first_answer(prompt, message, row)
        if answer is None or (reasoning not in answer and (is_open or is_inline)):
            # The template writes a past turn otherwise than it starts a new one.
            marked = self._render([*before, {**message, "content": _PLACEHOLDER}], tools, False)
            _, found, ending = marked.partition(_PLACEHOLDER)
            if is_open and is_inline:
                content = content.lstrip().removeprefix(OPEN).lstrip()
            elif is_open:
                is_tight = row.is_regenerated and prompt.endswith(OPEN)  # as DeepSeek V3.1 writes
                content = reasoning + (CLOSE if is_tight else f"\n{CLOSE}\n\n") + content
            if found:
                answer = content + ending
            elif "tool_calls" in message:  # which some templates write in place of the content
                answer = _after_shared_start(whole, prompt)
            else:
                answer = content + (self.tokenizer.eos_token or "")
        if row.is_regenerated and reasoning not in answer and not is_inline:
            answer = _with_thought(answer, reasoning, self._template)
        return answer.removesuffix(self._end_of_turn[1]).rstrip()

    def _without_ending(self, prompt: str, answer: str, message: Message) -> str:
        """Trim a cut-off answer to what was written: it closes no thought or turn."""
        content, reasoning = without_reasoning(message)["content"].strip(), reasoning_of(message)
        if prompt.rstrip().endswith(OPEN) and not reasoning and CLOSE not in message["content"]:
            return str(message["content"])  # the thought that the prompt opened
        stop = self._end_of_turn[0] or self.tokenizer.eos_token or ""
        answer, last = answer.removesuffix(stop), content or reasoning
        if "tool_calls" in message or last not in answer:
            return answer
        return answer[: answer.rfind(last) + len(last)]

    def _first_answer(self, prompt: str, message: Message, row: Conversation) -> str | None:
        """Render the turn as if it were the first, for templates that rewrite earlier ones."""
        try:
            start = self._render(_SHORTEST_CHAT, row.tools, to_answer=True)
            whole = self._render([*_SHORTEST_CHAT, message], row.tools, to_answer=False)
        except BadRow:
            return None
        header = start[-_HEADER_CHARACTERS:]
        if row.is_regenerated or "tool_calls" in message:  # Mistral's header is shorter than that
            header = header.rpartition(_SHORTEST_CHAT[0]["content"])[2]
        fits = whole.startswith(start) and prompt.endswith(header)
        return whole[len(start) :] if fits else None

    @functools.cached_property
    def _start(self) -> str:
        """The shortest prompt, which shows the thinking mode."""
        try:
            return self._render(_SHORTEST_CHAT, None, to_answer=True)
        except BadRow:
            return ""

    @functools.cached_property
    def _end_of_turn(self) -> tuple[str, str]:
        """The end-of-turn token, and what follows it but is never generated, such as a header."""
        messages = [*_SHORTEST_CHAT, {"role": "assistant", "content": _PLACEHOLDER}]
        try:
            ending = self._render(messages, None, to_answer=False).partition(_PLACEHOLDER)[2]
        except BadRow:
            return "", ""
        specials = {token for token in self.encoder.special_tokens if token in ending}
        likely = {s for s in specials if s == self.tokenizer.eos_token or f"{s}\n" in ending}
        stop = min(likely or specials, key=ending.index, default="")
        return stop, ending.partition(stop)[2] if stop else ""

    @functools.cached_property
    def _stops(self) -> tuple[str, ...]:
        """The tokens that end an answer, as text."""
        others = [self._channels.final_stop, self._channels.call_stop] if self._channels else []
        return tuple(filter(None, [self._end_of_turn[0], self.tokenizer.eos_token, *others]))

    @functools.cached_property
    def _fingerprint(self) -> str:
        text = json.dumps([self.tokenizer.get_vocab(), self._template], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def _render(self, messages: list[Message], tools: Any, to_answer: bool) -> str:
        if not self._template:
            return "".join(message["content"] + "\n" for message in messages)
        try:
            return self._apply_template(messages, tools, to_answer)
        except BadRow:
            for other in other_forms(messages):
                with contextlib.suppress(BadRow):
                    return self._apply_template(other, tools, to_answer)
            raise

    def _apply_template(self, messages: list[Message], tools: Any, to_answer: bool) -> str:
        switches = {} if self.thinking is None else dict.fromkeys(THINKING_SWITCHES, self.thinking)
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages, tools, tokenize=False, add_generation_prompt=to_answer, **switches
            )
        except ImportError:
            raise
        except Exception as error:  # a template is a program, and fails in all of Python's ways
            raise BadRow("the chat template failed", one_line(error)) from None
        if not is_text(text):
            raise BadRow(NOT_TEXT)
        return text


def _is_learned(message: Message) -> bool:
    """Whether a turn is trained on. OpenAI's format gives weight 0 to one that is only context."""
    return message["role"] == "assistant" and message.get("weight") != 0 and not is_empty(message)


def _with_thought(answer: str, reasoning: str, template: str) -> str:
    """Put back reasoning that the target wrote, in the tags that its template mentions."""
    if answer.startswith(OPEN + CLOSE):
        return OPEN + reasoning + answer.removeprefix(OPEN)
    if "[THINK]" in template:
        return f"[THINK]{reasoning}[/THINK]{answer}"
    return f"{OPEN}\n{reasoning}\n{CLOSE}\n\n{answer}" if CLOSE in template else answer


def _after_shared_start(whole: str, prompt: str) -> str:
    """Return `whole` from the end of the turn's header, which is what `prompt` ends with."""
    header = re.sub(rf"({OPEN}|{CLOSE}|\s)*$", "", prompt[-200:])[-16:]
    return whole.rpartition(header)[2] if header in whole else ""


def _left_out(message: Message, answer: str) -> Iterator[str]:
    if reasoning_of(message) not in answer:
        yield "reasoning is left out, by --no-thinking or by the chat template"
    if any(call["function"]["name"] not in answer for call in message.get("tool_calls", ())):
        yield "the chat template does not write tool calls"
    if without_reasoning(message)["content"].strip() not in answer:
        yield "the chat template rewrites or omits the text of an answer"


def _left_out_of_prompt(messages: list[Message], prompt: str) -> Iterator[str]:
    for message in messages:
        text, role = message["content"].strip(), message["role"]
        if role == "assistant" or text in prompt:
            continue
        if json.dumps(text, ensure_ascii=False)[1:-1] not in prompt:  # as tool results may be
            yield f"the chat template rewrites or omits a {role} message"
