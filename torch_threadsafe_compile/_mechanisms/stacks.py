"""Read the stacks of threads that are running.

Python 3.11 may collect garbage while it makes the object for a frame. If a finalizer then hands
over the GIL, the frame's thread can return from it, and the object points at freed memory.
"""

import functools
import gc
import itertools
import operator
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar, cast

T = TypeVar("T")


def innermost_frames() -> dict[int, FrameType]:
    """The result leads back to the callers' frames, so a variable that holds it makes a cycle.

    That would keep other threads' tensors until the collector runs. On torch 2.9 it then empties
    those that C++ still uses: "'FakeTensor' object has no attribute 'fake_mode'".
    """
    return _without_collecting(sys._current_frames)


def frames_of(thread: int) -> list[FrameType]:
    """Innermost first."""
    return frames_from(innermost_frames().get(thread))


def frames_from(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = _without_collecting(functools.partial(getattr, frame, "f_back"))
    return frames


def other_threads_frames() -> dict[int, FrameType]:
    frames = innermost_frames()
    del frames[threading.get_ident()]
    return frames


def call_unless_moved(
    innermost: dict[int, FrameType], function_in_c: Callable[[Any], object], argument: object
) -> bool:
    """Call it if the other threads are still in these frames, with no switch after the check."""
    me = {threading.get_ident(): None}
    now = map(operator.or_, map(operator.call, [sys._current_frames]), [me])
    still = map(operator.eq, now, [innermost | me])
    calls = map(function_in_c, itertools.compress([argument], still))
    return bool(_without_collecting(functools.partial(list, calls)))


def format_frames(frames: list[FrameType]) -> str:
    summary = traceback.StackSummary.extract((frame, frame.f_lineno) for frame in reversed(frames))
    return "".join(summary.format())


def _without_collecting(function_in_c: Callable[[], T]) -> T:
    # No bytecode runs between the three calls, so no other thread sees the collector off.
    calls = map(operator.call, (gc.disable, function_in_c, gc.enable))
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return function_in_c()
    try:
        return cast(T, list(calls)[1])
    except BaseException:
        gc.enable()
        raise
