"""What is wrong with a call, judged by the serial runs."""

import itertools
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Iterator
from types import FrameType

from ..._mechanisms.stacks import format_frames, frames_of
from ..._mechanisms.threads import helpers, is_within, module_of
from .calls import Call
from .results import differences
from .settings import Settings

Finding = tuple[str, str]  # who, and what
_OUR_CALLERS = ("threading", "torch_threadsafe_compile._proof")
_FRAMES_OF_BYSTANDERS = 6


def findings_of(call: Call, serial: list[Call], settings: Settings) -> Iterator[Finding]:
    if not call.future.done():
        frames = frames_of((call.thread and call.thread.ident) or 0)
        yield call.name, f"did not finish in time, and stood at\n{_stack(frames)}"
    elif (error := call.future.exception()) is not None:
        yield call.name, f"raised\n{_traceback(error)}"
    else:
        if difference := differences(call.leaves, serial[0].leaves, settings):
            yield call.name, f"returned another result than the serial run\n{difference}"
        if missed := _missed_graphs(call, serial):
            yield call.name, f"fell back to eager\n{missed}"


def bystanders(calls: list[Call]) -> Iterator[Finding]:
    """A stuck call may be waiting for a thread that is not ours."""
    known = {threading.current_thread(), *helpers, *(call.thread for call in calls)}
    for thread in threading.enumerate():
        if thread not in known and (frames := frames_of(thread.ident or 0)):
            stack = _stack(frames, _FRAMES_OF_BYSTANDERS)
            yield repr(thread.name), f"(not started by the check) stood at\n{stack}"


def _missed_graphs(call: Call, serial: list[Call]) -> str:
    """By function, since the callees of one that runs eagerly get graphs of their own."""
    ran, (first, *others) = Counter(call.graphs.ran), [Counter(c.graphs.ran) for c in serial]
    fewest = min(graphs.total() for graphs in (first, *others))
    for graphs in others:
        first &= graphs
    lines = [f"{origin}: {ran[origin]} instead of {first[origin]}" for origin in first - ran]
    if not lines and ran.total() >= fewest:
        return ""
    return "\n".join([f"Compiled graphs run: {ran.total()}, and serially {fewest}", *lines])


def _traceback(error: BaseException) -> str:
    start = error.__traceback__
    while start and start.tb_next and _is_ours(start.tb_frame):
        start = start.tb_next
    return "".join(traceback.format_exception(type(error), error, start)).rstrip()


def _stack(frames: list[FrameType], limit: int = sys.maxsize) -> str:
    shown = list(itertools.dropwhile(_is_ours, reversed(frames)))[::-1] or frames
    return format_frames(shown[:limit]).rstrip()


def _is_ours(frame: FrameType) -> bool:
    return is_within(module_of(frame), _OUR_CALLERS)
