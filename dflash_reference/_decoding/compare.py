"""Drafters against each other and against plain decoding, on the same prompts."""

import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from .._base.metrics import Answer, Decoded, Evaluation, ratio_errors, standard_error
from .._data.rows import Conversation
from .speculator import Speculator


class Trial(NamedTuple):
    """One drafter's answer to one prompt."""

    row: int  # the turns of a conversation share it
    answer: Answer
    seconds: float
    plain: list[int] | None  # None without the baseline
    plain_seconds: float


def run_trials(
    speculators: Sequence[Speculator],
    conversations: Sequence[Conversation],
    max_new_tokens: int,
    baseline: bool,
    on_prompt: Callable[[int, int], None] | None,
) -> list[list[Trial]]:
    """Return each drafter's trials. They take turns, so that a change of load slows all alike."""
    first, info = speculators[0], speculators[0].target.info
    # The first calls choose kernels and capture CUDA graphs, which belongs in no time.
    prompt = info.prompt_ids(conversations[0], max_new_tokens)
    for speculator in speculators:
        list(speculator.speculate(prompt, min(max_new_tokens, 20)))
    if baseline:
        _decode_plainly(first, prompt, 2)

    trials: list[list[Trial]] = [[] for _ in speculators]
    total = sum(each.open_turns for each in conversations)
    for row, conversation in enumerate(conversations):
        for _ in range(conversation.open_turns):
            prompt = info.prompt_ids(conversation, max_new_tokens)
            plain = _decode_plainly(first, prompt, max_new_tokens) if baseline else (None, 0.0)
            for speculator, own in zip(speculators, trials, strict=True):
                start = time.perf_counter()
                answer = Answer(prompt, list(speculator.speculate(prompt, max_new_tokens)))
                own.append(Trial(row, answer, time.perf_counter() - start, *plain))
            # One answer leads to the next turn for all drafters, so they get the same prompts.
            ids = [token for token in trials[0][-1].answer.tokens if token not in info.stop_tokens]
            text = info.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            conversation = conversation.answered(text)
            if on_prompt:
                on_prompt(len(trials[0]), total)
    return trials


def turns_of(conversation: Conversation) -> Iterator[Conversation]:
    """Yield each turn's prompt with empty answers, so that it can be checked before decoding."""
    for _ in range(conversation.open_turns):
        yield conversation
        conversation = conversation.answered("")


def _decode_plainly(
    speculator: Speculator, prompt: list[int], max_new_tokens: int
) -> tuple[list[int], float]:
    """Time the baseline, and undo its random draws: skipping it must change no other figure."""
    generator = speculator.sampler.generator
    state = generator.get_state() if generator else None
    start = time.perf_counter()
    tokens = speculator.decode_plainly(prompt, max_new_tokens)
    seconds = time.perf_counter() - start
    if generator and state is not None:
        generator.set_state(state)
    return tokens, seconds


def decoded_of(speculator: Speculator, trials: Sequence[Trial]) -> Decoded:
    answers = [trial.answer for trial in trials]
    return Decoded(speculator.block_size, "the prompts given to eval", answers)


def summarize(
    speculator: Speculator, trials: Sequence[Trial], first: Sequence[Trial] | None = None
) -> Evaluation:
    """Sum up a drafter's trials, and compare them with those of the `first` drafter."""
    decoded, errors = decoded_of(speculator, trials), _errors(trials)
    speedup = identical = None
    if trials[0].plain is not None:
        plain_tokens = sum(len(trial.plain or ()) for trial in trials)
        plain_rate = plain_tokens / sum(trial.plain_seconds for trial in trials)
        speedup = decoded.new_tokens / sum(trial.seconds for trial in trials) / plain_rate
        if not speculator.sampler.temperature:
            identical = sum(trial.answer.tokens == trial.plain for trial in trials) / len(trials)
    result = Evaluation(
        acceptance_length=decoded.acceptance_length,
        standard_error=standard_error(errors),
        speedup=speedup,
        identical=identical,
        prompts=len(trials),
        new_tokens=decoded.new_tokens,
        verification_passes=decoded.passes,
        acceptance_by_position=decoded.acceptance_by_position,
    )
    if first is None:
        return result
    paired = [own - other for own, other in zip(errors, _errors(first), strict=True)]
    difference = result.acceptance_length - decoded_of(speculator, first).acceptance_length
    return dataclasses.replace(
        result, difference=difference, difference_error=standard_error(paired)
    )


def _errors(trials: Sequence[Trial]) -> list[float]:
    """The turns of a conversation are not independent, so they count as one sample."""
    passes: dict[int, list[list[int]]] = {}
    for trial in trials:
        passes.setdefault(trial.row, []).extend(trial.answer.rounds[1:])
    return ratio_errors(list(passes.values()))
