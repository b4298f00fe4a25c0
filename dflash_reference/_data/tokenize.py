"""Conversations to token ids, with the assistant's tokens marked."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import jinja2
import numpy as np
import numpy.typing as npt

from .._errors import InputError, one_line
from .readers import Conversation, Message

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sample:
    ids: npt.NDArray[np.int32]
    supervised: npt.NDArray[np.bool_]

    def __len__(self) -> int:
        return len(self.ids)

    def anchor_candidates(self) -> npt.NDArray[np.intp]:
        """Positions of supervised tokens that another one follows."""
        return np.flatnonzero(self.supervised[:-1] & self.supervised[1:])


class ChatFormat:
    """The target's chat template, used so that each answer follows the prompt serving builds."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        if not tokenizer.chat_template:
            _log.warning(
                "The target has no chat template, so each message is a plain line of text."
            )

    def prompt_ids(self, conversation: Conversation) -> list[int]:
        text = self._render(conversation.prompt, conversation.source, to_answer=True)
        if not (ids := self._encode_prompt(text)):
            raise InputError(f"{conversation.source}: the prompt is empty")
        return ids

    def sequences(
        self, conversation: Conversation, max_length: int
    ) -> Iterator[tuple[list[int], list[bool]]]:
        """Yield ids and their supervision: once, unless the template rewrites earlier turns."""
        ids: list[int] = []
        supervised: list[bool] = []
        for turn, message in enumerate(conversation.messages):
            if message["role"] != "assistant":
                continue
            prompt, answer = self._split_turn(conversation, turn)
            prompt_ids = self._encode_prompt(prompt)
            if prompt_ids[: len(ids)] != ids:
                yield ids, supervised
                supervised = []
            answer_ids = self.tokenizer.encode(answer, add_special_tokens=False, verbose=False)
            supervised += [False] * (len(prompt_ids) - len(supervised)) + [True] * len(answer_ids)
            ids = prompt_ids + answer_ids
            if len(prompt_ids) >= max_length:
                break
        yield ids, supervised

    def _split_turn(self, conversation: Conversation, turn: int) -> tuple[str, str]:
        messages, source = conversation.messages, conversation.source
        prompt = self._render(messages[:turn], source, to_answer=True)
        if self.tokenizer.chat_template:
            whole = self._render(messages[: turn + 1], source, to_answer=False)
            if whole.startswith(prompt):
                # The line break after the end-of-turn token is never generated.
                return prompt, whole[len(prompt) :].rstrip()
        return prompt, messages[turn]["content"] + (self.tokenizer.eos_token or "")

    def _render(self, messages: list[Message], source: str, *, to_answer: bool) -> str:
        if not self.tokenizer.chat_template:
            return "".join(message["content"] + "\n" for message in messages)
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    messages, tokenize=False, add_generation_prompt=to_answer
                )
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise InputError(f"{source}: the chat template failed: {one_line(error)}") from None

    def _encode_prompt(self, text: str) -> list[int]:
        # A template writes its own special tokens.
        plain = not self.tokenizer.chat_template
        return list(self.tokenizer.encode(text, add_special_tokens=plain, verbose=False))


def build_samples(
    conversations: Iterable[Conversation], chat: ChatFormat, max_length: int
) -> list[Sample]:
    samples, rows, cut, skipped = [], 0, 0, 0
    for conversation in conversations:
        rows += 1
        for ids, supervised in chat.sequences(conversation, max_length):
            sample = Sample(
                np.array(ids[:max_length], np.int32), np.array(supervised[:max_length], np.bool_)
            )
            if sample.anchor_candidates().size:
                samples.append(sample)
                cut += len(ids) > max_length
            else:
                skipped += 1
    too_short = f"fewer than two answer tokens within --max-length {max_length}"
    if not samples:
        raise InputError(f"nothing to learn from: all {rows} rows have {too_short}")
    _log.info(
        "Data: %d samples, %d tokens, from %d rows", len(samples), sum(map(len, samples)), rows
    )
    if cut:
        _log.warning("%d samples were cut at --max-length %d.", cut, max_length)
    if skipped:
        _log.warning("%d samples were skipped: they have %s.", skipped, too_short)
    return samples


def token_mask(
    samples: Iterable[Sample], vocab_size: int, *, answers_only: bool
) -> npt.NDArray[np.bool_]:
    """Mark the token ids that occur in the samples."""
    seen = np.zeros(vocab_size, np.bool_)
    for sample in samples:
        seen[sample.ids[sample.supervised] if answers_only else sample.ids] = True
    return seen
