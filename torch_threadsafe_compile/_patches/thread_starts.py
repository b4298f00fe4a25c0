"""Who starts threads, which the patches that leave restores out need to know (every release).

A thread that starts and ends within a compile leaves no clock to read, and its draws would be
undone. Threads that torch starts for itself, on the other hand, must not count as company.
"""

import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._mechanisms import threads
from .._mechanisms.edits import WrapFunction, hide_from_dynamo
from .._mechanisms.wrappers import callers_of
from .._patch import Edit, Patch

_HELPER_MAKERS = ("torch._inductor", "torch._dynamo", "triton", "tqdm._monitor")


def _start(start: Callable[[], None], thread: threading.Thread, args: Any, kwargs: Any) -> None:
    modules = map(threads.module_of, callers_of(threading.Thread, "start"))
    starter = next((m for m in modules if not threads.is_stdlib(m)), "")
    if threads.is_within(starter, _HELPER_MAKERS) or (
        not starter and threading.current_thread() in threads.helpers
    ):
        threads.helpers.add(thread)
    elif thread not in threads.helpers:
        threads.count_start()
        for action in threads.on_start:
            action()
    start(*args, **kwargs)


def _plan(_torch: ModuleType) -> list[Edit]:
    edit = WrapFunction(threading.Thread, "start", _start)
    hide_from_dynamo(_start, with_callees=True)
    return [edit]


PATCH = Patch("thread_starts", "torch", _plan)
