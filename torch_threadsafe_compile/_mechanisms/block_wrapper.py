"""Wrap a function that is decorated with `contextlib.contextmanager`."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from .._patch import Unsupported, require
from .edits import hide_from_dynamo
from .wrappers import layers, own_function

# Makes torch's own context manager, with the caller's arguments.
MakeBlock = functools.partial[contextlib.AbstractContextManager[Any]]


class WrapBlock:
    """Puts the generator `wrapper(make_block)` in the place of the one that the decorator holds.

    The decorated function stays the same object, so from-imports made earlier are covered.
    """

    def __init__(
        self, module: ModuleType, name: str, wrapper: Callable[[MakeBlock], Iterator[Any]]
    ) -> None:
        self._steps = steps = own_function(module, name)
        functions = [it for it in layers(require(module, name), name) if type(it) is FunctionType]
        decorated = [it for it in functions if it.__globals__ is vars(contextlib)]
        if not decorated or not decorated[-1].__closure__:
            raise Unsupported(f"{module.__name__}.{name} is not made by contextlib.contextmanager")
        self._cell = decorated[-1].__closure__[0]
        factory: Callable[..., Any] = contextlib.contextmanager(steps)

        @functools.wraps(steps)
        def wrapped(*args: Any, **kwargs: Any) -> Iterator[Any]:
            steps(*args, **kwargs)  # which only checks the arguments
            return wrapper(functools.partial(factory, *args, **kwargs))

        hide_from_dynamo(wrapped, with_callees=True)
        self._wrapped = wrapped

    def apply(self) -> None:
        self._cell.cell_contents = self._wrapped

    def undo(self) -> None:
        self._cell.cell_contents = self._steps
