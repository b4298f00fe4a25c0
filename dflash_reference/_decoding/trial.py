"""What speculative decoding made of some prompts, and the acceptance figures that follow."""

from dataclasses import dataclass
from typing import NamedTuple


class Answer(NamedTuple):
    prompt: list[int]
    # The prefill's token, then what each verification pass yields: accepted drafts and one more.
    rounds: list[list[int]]

    @property
    def tokens(self) -> list[int]:
        return [token for tokens in self.rounds for token in tokens]


@dataclass(frozen=True)
class Trial:
    block_size: int
    about: str  # which prompts these are
    answers: list[Answer]

    @property
    def _yields(self) -> list[int]:
        """Each answer's first token comes from the prefill, and is no credit to the drafter."""
        return [len(tokens) for answer in self.answers for tokens in answer.rounds[1:]]

    @property
    def passes(self) -> int:
        return len(self._yields)

    @property
    def new_tokens(self) -> int:
        return sum(len(answer.tokens) for answer in self.answers)

    @property
    def acceptance_length(self) -> float:
        return sum(self._yields) / self.passes if self.passes else 1.0

    @property
    def acceptance_by_position(self) -> tuple[float, ...]:
        """The share of passes that kept each draft. The sum is the acceptance length less 1."""
        yields = self._yields
        return tuple(
            sum(length > slot for length in yields) / max(len(yields), 1)
            for slot in range(1, self.block_size)
        )
