"""One answer as text, cut where accepted drafts and the target's own tokens meet."""

import itertools
import os
import unicodedata
from typing import Any, NamedTuple

from .._base.metrics import Answer, Decoded

_MOST_PROMPT_TOKENS = 400
_MOST_PASSES = 300  # each cut decodes all that is before it
_JOINER = "\N{ZERO WIDTH JOINER}"
# Browsers hide control characters, and those for direction reorder the text around them.
_CONTROLS = (*range(9), *range(11, 32), *range(127, 160))
_DIRECTION_MARKS = (*range(0x202A, 0x202F), *range(0x2066, 0x206A))
_ESCAPES = {code: ascii(chr(code))[1:-1] for code in _CONTROLS + _DIRECTION_MARKS}


class Piece(NamedTuple):
    text: str
    is_accepted: bool


class Example(NamedTuple):
    number: int  # among the answers, from 1
    acceptance_length: float
    prompt: str
    pieces: list[Piece]
    hidden_prompt_tokens: int
    hidden_answer_tokens: int


def answer_lengths(decoded: Decoded) -> dict[int, float]:
    """Return the acceptance length of each answer that has one, by its index."""
    return {
        index: Decoded(decoded.block_size, decoded.about, [answer]).acceptance_length
        for index, answer in enumerate(decoded.answers)
        if len(answer.rounds) > 1
    }


def typical_example(decoded: Decoded, tokenizer: Any) -> Example | None:
    """Pick the answer whose acceptance length is nearest to the overall one."""
    if not decoded.answers:
        return None
    lengths, overall = answer_lengths(decoded), decoded.acceptance_length
    index = min(lengths, key=lambda index: abs(lengths[index] - overall), default=0)
    whole = decoded.answers[index]
    shown = Answer(whole.prompt[-_MOST_PROMPT_TOKENS:], whole.rounds[: _MOST_PASSES + 1])
    return Example(
        index + 1,
        lengths.get(index, 1.0),
        *_decode(shown, tokenizer),
        hidden_prompt_tokens=len(whole.prompt) - len(shown.prompt),
        hidden_answer_tokens=len(whole.tokens) - len(shown.tokens),
    )


def _decode(answer: Answer, tokenizer: Any) -> tuple[str, list[Piece]]:
    """Decode the whole text, and cut it into the prompt and the answer's pieces.

    Tokens decoded alone lose spaces and break characters. One that is split over tokens goes with
    the token that completes it.
    """
    ids = answer.prompt + answer.tokens

    def decode(count: int) -> str:
        return str(tokenizer.decode(ids[:count], clean_up_tokenization_spaces=False))

    def end_of(count: int, at_least: int) -> int:
        shared = os.path.commonprefix([text, decode(count)])  # noqa: RUF071  # text, not paths
        end = max(len(shared), at_least)
        while 0 < end < len(text) and _belong_together(text[end - 1], text[end]):
            end += 1
        return end

    text, count = decode(len(ids)), len(answer.prompt)
    start = end_of(count, 0)
    prompt, pieces = text[:start].translate(_ESCAPES), []
    kinds = [at < len(tokens) - 1 for tokens in answer.rounds for at in range(len(tokens))]
    for is_accepted, run in itertools.groupby(kinds):
        count += len(list(run))
        if (end := end_of(count, start)) > start:
            pieces.append(Piece(text[start:end].translate(_ESCAPES), is_accepted))
        start = end
    return prompt, pieces


def _belong_together(before: str, after: str) -> bool:
    """Whether two characters are a letter and its accent, or parts of one emoji."""
    is_skin_tone = "\U0001f3fb" <= after <= "\U0001f3ff"
    return _JOINER in (before, after) or is_skin_tone or unicodedata.category(after)[0] == "M"
