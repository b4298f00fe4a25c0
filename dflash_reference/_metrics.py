"""The figures that training and evaluation report."""

from dataclasses import dataclass
from typing import Literal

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
    speedup: float  # speculative over plain tokens per second, prefill included
    identical: float | None  # the share of outputs equal to plain greedy; None when sampling
    prompts: int
    new_tokens: int
    verification_passes: int
    acceptance_by_position: tuple[float, ...] = ()  # the share of passes that kept each draft
