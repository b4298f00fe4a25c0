"""Hidden states that the caller of `train` already has, so that no target thread makes them."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import NamedTuple

from .._data.samples import Sample
from .replica import HiddenStates


class Known(NamedTuple):
    """The states must be of the run's target, taps and dtype, and each matrix in one piece."""

    prompt: list[int]
    answer: list[int]
    states: HiddenStates


_BY_PROMPT: ContextVar[Mapping[tuple[int, ...], Known]] = ContextVar("known_states")


@contextlib.contextmanager
def known_states(documents: Iterable[Known]) -> Iterator[None]:
    """For runs that this thread starts meanwhile."""
    token = _BY_PROMPT.set({tuple(each.prompt): each for each in documents})
    try:
        yield
    finally:
        _BY_PROMPT.reset(token)


def find_known(samples: Iterable[Sample], with_final: bool) -> dict[int, HiddenStates]:
    """By sample. An answer that came back from text as other tokens is left to the target."""
    by_prompt, found = _BY_PROMPT.get({}), {}
    for index, sample in enumerate(samples if by_prompt else ()):
        ids = sample.ids.tolist()
        known = by_prompt.get(tuple(ids[: sample.supervised.argmax()]))
        if known and ids == (known.prompt + known.answer)[: len(ids)]:
            (taps,), (final,) = known.states
            found[index] = HiddenStates([taps[: len(ids)]], [final[: len(ids)]] * with_final)
    return found
