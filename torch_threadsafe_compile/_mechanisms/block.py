"""A context manager whose exit Ctrl-C cannot skip."""

import io
import operator
import threading
from collections.abc import Callable, Generator
from typing import Any

from .edits import hide_from_dynamo

Steps = Generator[Any, None, None]


class Block(io.IOBase):
    """Runs `steps()` to its `yield` on entry, and closes it on exit. Threads may share and nest it.

    Python handles signals as a function starts, so an `__exit__` written in Python can be
    interrupted before its first line. That of `IOBase` is C, and so is its way to `close`.
    """

    closed = True  # or `IOBase` would call `close` as it is collected
    close = property(operator.attrgetter("_innermost.close"))

    def __init__(self, steps: Callable[[], Steps]) -> None:
        self._steps, self._innermost = steps, threading.local()
        hide_from_dynamo(Block.__enter__, Block._nested, with_callees=True)

    def __enter__(self) -> Any:
        steps = self._nested(getattr(self._innermost, "close", None))
        try:
            result = next(steps)
            self._innermost.close = steps.close
        except BaseException:
            steps.close()
            raise
        return result

    def _nested(self, close_outer: object) -> Steps:
        try:
            yield from self._steps()
        finally:
            self._innermost.close = close_outer

    def around(self, function: Callable[..., Any], _self: object, args: Any, kwargs: Any) -> Any:
        """A wrapt wrapper that makes each call inside the block."""
        with self:
            return function(*args, **kwargs)
