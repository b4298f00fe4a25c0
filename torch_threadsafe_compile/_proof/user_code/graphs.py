"""Empty Dynamo's cache, and count the compiled graphs that each thread runs.

Every backend's result becomes a global of the compiled frame, so that is where we wrap it.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch._dynamo

from ..._mechanisms.edits import WrapFunction, hide_from_dynamo


@dataclass
class Tally:
    """The function that each graph came from. Lists, since `append` has no frame to compile."""

    ran: list[str] = field(default_factory=list)
    compiled: list[str] = field(default_factory=list)


class _Current(threading.local):
    tally: Tally | None = None


_current = _Current()


def empty_cache() -> None:
    """Caches on disk stay as they are: they are the user's, and take minutes to fill."""
    handler = getattr(torch._dynamo, "callback_handler", None)
    lists = [getattr(handler, name, []) for name in ("start_callbacks", "end_callbacks")]
    saved = [list(callbacks) for callbacks in lists]
    torch.compiler.reset()
    for callbacks, before in zip(lists, saved, strict=True):
        callbacks[:] = before  # the reset drops the user's compile callbacks too


@contextlib.contextmanager
def tallied(tally: Tally) -> Iterator[None]:
    _current.tally = tally
    try:
        yield
    finally:
        _current.tally = None


@contextlib.contextmanager
def counting() -> Iterator[None]:
    """Graphs that are compiled meanwhile report their runs. On another torch, none may."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(Exception):  # the check tries a graph of its own, and warns
            owner = torch._dynamo.output_graph.OutputGraph
            edit = WrapFunction(owner, "install_global_unsafe", _install)
            edit.apply()
            stack.callback(edit.undo)
        yield


def _install(install: Callable[..., Any], output: Any, args: Any, kwargs: Any) -> Any:
    with contextlib.suppress(AttributeError, ValueError):
        name, graph = args
        if name.startswith("__compiled_fn"):
            code = output.root_tx.f_code
            place = f"{os.path.basename(code.co_filename)}:{code.co_firstlineno}"
            args = name, _counted(graph, f"{code.co_name} ({place})")
    return install(*args, **kwargs)


def _counted(graph: Callable[..., Any], origin: str) -> Callable[..., Any]:
    @functools.wraps(graph)
    def run(*args: Any, **kwargs: Any) -> Any:
        if _current.tally is not None:
            _current.tally.ran.append(origin)
        return graph(*args, **kwargs)

    hide_from_dynamo(run)
    if _current.tally is not None:
        _current.tally.compiled.append(origin)
    return run
