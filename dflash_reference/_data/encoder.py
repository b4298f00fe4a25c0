"""The target's tokenizer, used on batches of prompts and answers."""

import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any

_PROBE = " Probe 12\n\n\tcafé 词 🙂 "


class Encoder:
    def __init__(self, tokenizer: Any, adds_special_tokens: bool) -> None:
        """`adds_special_tokens` is for prompts that no template has put them in."""
        self._tokenizer, self._adds_special_tokens = tokenizer, adds_special_tokens

    def prompts(self, texts: Sequence[str]) -> list[list[int]]:
        return self._encode(texts, self._adds_special_tokens)

    def plain_texts(self, texts: Sequence[str]) -> list[list[int]]:
        return self._encode(texts, special=True)

    def answers(self, prompts: Sequence[str], texts: Sequence[str]) -> list[list[int]]:
        """Encode each answer as it follows the end of its prompt."""
        answers = self._encode(texts, special=False)
        if self._marks_start_of_text:
            wholes = self._encode(list(map("".join, zip(prompts, texts, strict=True))), False)
            for place, head in enumerate(self._encode(prompts, special=False)):
                if wholes[place][: len(head)] == head:
                    answers[place] = wholes[place][len(head) :]
        return answers

    @functools.cached_property
    def special_tokens(self) -> set[str]:
        added = self._tokenizer.added_tokens_decoder.values()
        return {token.content for token in added if token.special and token.content.strip()}

    def special_tokens_in(self, text: str) -> list[str]:
        return self._special_token.findall(text) if self.special_tokens else []

    @functools.cached_property
    def _special_token(self) -> re.Pattern[str]:
        """Group the tokens by their start, or each `<` in a text is tried against thousands."""
        groups = itertools.groupby(sorted(self.special_tokens, reverse=True), lambda each: each[:3])
        return re.compile(
            "|".join(
                f"{re.escape(start)}(?:{'|'.join(re.escape(each[3:]) for each in tokens)})"
                for start, tokens in groups
            )
        )

    @functools.cached_property
    def _marks_start_of_text(self) -> bool:
        """Whether each text gets a leading space (SentencePiece), which an answer must lack."""
        first, second, both = self._encode(["\n", "a", "\na"], special=False)
        return first + second != both

    def _encode(self, texts: Sequence[str], special: bool) -> list[list[int]]:
        """Encode a batch, which the tokenizer spreads over the cores."""
        if not texts:
            return []
        return (self._by_backend if self._has_plain_backend else self._by_wrapper)(texts, special)

    @functools.cached_property
    def _has_plain_backend(self) -> bool:
        """Whether transformers only wraps the Rust tokenizer. The probe also resets its options."""
        if not hasattr(getattr(self._tokenizer, "backend_tokenizer", None), "encode_batch_fast"):
            return False
        return self._by_wrapper([_PROBE], True) == self._by_backend([_PROBE], True)

    def _by_backend(self, texts: Sequence[str], special: bool) -> list[list[int]]:
        """Encode without working out each token's text and offsets."""
        encode = self._tokenizer.backend_tokenizer.encode_batch_fast
        return [each.ids for each in encode(list(texts), add_special_tokens=special)]

    def _by_wrapper(self, texts: Sequence[str], special: bool) -> list[list[int]]:
        ids: list[list[int]] = self._tokenizer(
            list(texts), add_special_tokens=special, return_attention_mask=False, verbose=False
        )["input_ids"]
        return ids
