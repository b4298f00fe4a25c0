"""Plain results: the figures of training and evaluation, and the rounds that decoding took."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class StepMetrics:
    """One optimizer step. The fields up to `tokens` depend on the seed, the others on timing."""

    step: int  # from 1
    total_steps: int
    loss: float
    gradient_norm: float  # before clipping
    learning_rate: float
    tokens: int  # in this step's samples, prompts included
    tokens_per_second: float
    queue_fill: float  # from 0 to 1
    elapsed_seconds: float
    # What each stage would do if it never waited. None: all its hidden states had been kept.
    target_tokens_per_second: float | None = None
    drafter_tokens_per_second: float | None = None
    # The part of the step's time that a thread of that stage did not need, on average.
    target_wait_seconds: float = 0.0
    drafter_wait_seconds: float = 0.0
    # Over recent steps: the slower stage, and the numbers of target and drafter devices to try.
    bottleneck: Literal["target", "drafter"] | None = None
    suggested_split: tuple[int, int] | None = None
    acceptance_length: float | None = None  # on the validation prompts, in the steps that validate


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    acceptance_length: float  # tokens that a verification pass yields, over all prompts
    # These two are None without the baseline.
    speedup: float | None  # speculative over plain tokens per second, prefill included
    identical: float | None  # the share of outputs equal to plain greedy; None when sampling
    prompts: int
    new_tokens: int
    verification_passes: int
    acceptance_by_position: tuple[float, ...] = ()  # the share of passes that kept each draft
    standard_error: float | None = None  # of the acceptance length; None for a single row
    drafter: str = ""
    method: str = ""  # how it decoded
    mismatch: str | None = None  # why outputs differ from plain greedy, if some do
    # By category or file, if there are several.
    groups: dict[str, "Evaluation"] = field(default_factory=dict, hash=False)
    compared: tuple["Evaluation", ...] = ()  # the drafters of `compare`, which have these two:
    difference: float | None = None  # the acceptance length, less the first drafter's
    difference_error: float | None = None  # its standard error, paired by row


def ratio_errors(samples: Sequence[Sequence[list[int]]]) -> list[float]:
    """Return each sample's term in the error of tokens per pass, by the delta method.

    A sample is a list of verification passes, each with the tokens that it gave.
    """
    tokens, passes = [sum(map(len, each)) for each in samples], list(map(len, samples))
    total = max(sum(passes), 1)
    ratio = sum(tokens) / total
    return [(own - ratio * count) / total for own, count in zip(tokens, passes, strict=True)]


def standard_error(errors: Sequence[float]) -> float | None:
    count = len(errors)
    return math.hypot(*errors) * math.sqrt(count / (count - 1)) if count > 1 else None


def with_error(value: float | None, error: float | None = None, sign: str = "") -> str:
    if value is None:
        return ""
    return f"{value:{sign}.2f}" + ("" if error is None else f" \N{PLUS-MINUS SIGN} {error:.2f}")


def describe_method(sampling: str, max_new_tokens: int, block_size: int, dtype: str) -> str:
    return f"{sampling}, up to {max_new_tokens} tokens, block size {block_size}, {dtype}"


class Answer(NamedTuple):
    prompt: list[int]
    # The prefill's token, then what each verification pass yields: accepted drafts and one more.
    rounds: list[list[int]]

    @property
    def tokens(self) -> list[int]:
        return [token for tokens in self.rounds for token in tokens]


@dataclass(frozen=True)
class Decoded:
    block_size: int
    about: str  # which prompts these are
    answers: list[Answer]

    @property
    def _yields(self) -> list[int]:
        """The tokens of each verification pass. The prefill's is no credit to the drafter."""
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
    def standard_error(self) -> float | None:
        return standard_error(ratio_errors([answer.rounds[1:] for answer in self.answers]))

    @property
    def acceptance_by_position(self) -> tuple[float, ...]:
        """The share of passes that kept each draft. The sum is the acceptance length less 1."""
        yields = self._yields
        return tuple(
            sum(length > slot for length in yields) / max(len(yields), 1)
            for slot in range(1, self.block_size)
        )
