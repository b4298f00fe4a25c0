"""Several datasets in one run: what each gives, and its share of the schedule."""

import collections
from collections.abc import Iterator, Sequence

import numpy as np

from .._base.errors import InputError
from .chat import ChatFormat
from .counts import Counts
from .origins import DatasetCounts, Origins, prompt_hashes
from .rows import Conversation
from .schedule import Mix, Schedule
from .sources import Source
from .token_store import Sample
from .tokenize import tokenize


def tokenize_datasets(
    source: Source, chat: ChatFormat, max_length: int, counts: Counts, origins: Origins
) -> Iterator[tuple[str, Sample]]:
    """Stream a source's samples with their places, and record in `origins` where they are from."""
    # Tokenizing reads ahead, and some rows give no sample.
    waiting = collections.deque[tuple[str, DatasetCounts, int, list[int]]]()

    def conversations() -> Iterator[Conversation]:
        for part, (number, rows) in enumerate(source.read_parts(counts, need_answers=True)):
            dataset, before = origins.datasets[number], counts.read
            for row in rows:
                waiting.append(
                    (row.source, dataset, part, list(prompt_hashes(row.messages, row.text)))
                )
                yield row
            dataset.rows_read += counts.read - before

    current = None
    for place, sample in tokenize(conversations(), chat, max_length, counts):
        if place is not current:  # a file that is listed twice has equal places
            while place is not current:
                current, dataset, part, hashes = waiting.popleft()
            origins.add_prompts(hashes, part, place)
            dataset.rows_used += 1
        dataset.samples += 1
        dataset.tokens += len(sample)
        dataset.supervised_tokens += int(np.count_nonzero(sample.supervised))
        yield place, sample


def mix_of(datasets: Sequence[DatasetCounts], weights: Sequence[float] | None) -> Mix | None:
    if weights is None or len(weights) == 1:
        return None
    if empty := next((each for each in datasets if not each.samples), None):
        raise InputError(
            f"{empty.name} gives no sample, so it cannot have a share: take it out of --data and "
            "--data-weights"
        )
    return Mix([each.samples for each in datasets], weights)


def describe_datasets(
    datasets: Sequence[DatasetCounts], schedule: Schedule, span: str = "the run"
) -> list[str]:
    """Give a line for each of several datasets, with what it adds to the schedule."""
    if len(datasets) < 2:
        return []
    length = schedule.length
    expected = [each.samples * length / schedule.sample_count for each in datasets]
    draws: Sequence[float] = schedule.mix.draws(length) if schedule.mix else expected
    return [
        f"{each.name}: {each.rows_read:,} rows read, {each.rows_used:,} used; {each.samples:,} "
        f"samples of {each.tokens:,} tokens, {each.supervised_tokens:,} supervised; "
        f"{count / (length or 1):.1%} of {span}, in which it is seen "
        f"{count / (each.samples or 1):.3g} times"
        for each, count in zip(datasets, draws, strict=True)
    ]
