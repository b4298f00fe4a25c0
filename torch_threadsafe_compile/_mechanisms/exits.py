"""Run an action after every `atexit` handler, when Python is about to end its daemon threads."""

import atexit
import threading
from collections.abc import Callable


class _Last:
    """`atexit` lets go of its handlers once it has called them all, and this object then ends."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action, self._is_due = action, False

    def __call__(self) -> None:
        # A program may also run the handlers itself, and then go on.
        self._is_due = not threading.main_thread().is_alive()

    def __del__(self) -> None:
        if self._is_due:
            self._action()


def after_atexit(action: Callable[[], None]) -> None:
    atexit.register(_Last(action))
