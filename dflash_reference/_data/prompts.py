"""Render the prompt of each turn of a chat, in time that is linear in the number of turns.

A template renders only whole chats. So a late turn is rendered in a window, which has the chat's
start and its last few turns, and what the turn changes there is changed in the previous prompt.
Whenever the number of turns has doubled, and at the end, the result is compared with the whole
chat's rendering. If they differ, as when a template numbers the turns, no window is used.
"""

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from .counts import BadRow
from .messages import Message

_TURNS_WITHOUT_WINDOW = 16
_ANSWERS_IN_WINDOW = 2  # before the previous turn


class Prompt(NamedTuple):
    kept: int  # characters of the previous prompt, with which this one starts
    rest: str
    window: list[Message]  # the messages that were rendered
    window_text: str


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Return the length of the common prefix of two strings, or of two lists."""
    length = min(len(first), len(second))
    if first[:length] == second[:length]:
        return length
    return bisect.bisect(range(length), False, key=lambda at: first[: at + 1] != second[: at + 1])


def render_prompts(
    render: Callable[[list[Message]], str], messages: list[Message], places: list[int]
) -> Iterator[Prompt]:
    """Yield the prompt for the answer at each of `places` among the messages."""
    text, done = "", 0
    while done < len(places):
        end = max(2 * done, _TURNS_WITHOUT_WINDOW)
        spliced = _by_windows(render, messages, places[done - 1 : end], text) if done else None
        if spliced:
            prompts, text = spliced
            yield from prompts
        else:
            for place in places[done:end]:
                prompt = _whole(render, messages[:place], text)
                text = prompt.window_text
                yield prompt
        done = end


def _whole(render: Callable[[list[Message]], str], history: list[Message], previous: str) -> Prompt:
    text = render(history)
    kept = shared_length(previous, text)
    return Prompt(kept, text[kept:], history, text)


def _by_windows(
    render: Callable[[list[Message]], str], messages: list[Message], places: list[int], text: str
) -> tuple[list[Prompt], str] | None:
    """Return the prompts after the first place's, which is `text`, and the last one's text."""
    first = next(place for place, each in enumerate(messages) if each["role"] == "assistant")
    prompts = []
    try:
        for previous, place in itertools.pairwise(places):
            start = _window_start(messages, first, previous, place)
            before = render(messages[:first] + messages[start:previous])
            prompt = _whole(render, messages[:first] + messages[start:place], before)
            if text.endswith(dropped := before[prompt.kept :]):
                prompt = prompt._replace(kept=len(text) - len(dropped))
            else:
                prompt = _whole(render, messages[:place], text)
            prompts.append(prompt)
            text = text[: prompt.kept] + prompt.rest
        return (prompts, text) if text == render(messages[: places[-1]]) else None
    except BadRow:  # which may be the window's fault
        return None


def _window_start(messages: list[Message], first: int, previous: int, place: int) -> int:
    """Find the answer at which the window starts. `first` is the place of the chat's first."""

    def is_tool_step(at: int) -> bool:
        return messages[at]["role"] == "tool" or "tool_calls" in messages[at]

    start = previous
    if not all(map(is_tool_step, range(previous, place))):
        # When a run of tool calls is over, templates drop the reasoning of all of them.
        while start > first and is_tool_step(start - 1):
            start -= 1
    answers = (at for at in range(start - 1, first, -1) if messages[at]["role"] == "assistant")
    return next(itertools.islice(answers, _ANSWERS_IN_WINDOW - 1, None), first)
