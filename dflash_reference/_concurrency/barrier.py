"""A barrier that lets every thread through, or none."""

import threading
from collections.abc import Callable

from .._base.heartbeat import wait_for
from .ordered_queue import Closed


class Barrier:
    """Blocks threads until all have arrived. `_changed` guards every attribute.

    `threading.Barrier`, aborted just as it opens, stops some threads and not others.
    """

    def __init__(self, threads: int, on_opening: Callable[[], None] = lambda: None) -> None:
        self._threads, self._on_opening = threads, on_opening
        self._changed = threading.Condition()
        self._arrived = self._openings = 0
        self._closed = False

    def wait(self) -> None:
        with self._changed:
            before = self._openings
            self._arrived += 1
            if self._arrived == self._threads and not self._closed:
                self._on_opening()
                self._arrived, self._openings = 0, before + 1
                self._changed.notify_all()
            try:
                wait_for(self._changed, lambda: self._closed or self._openings > before)
            except BaseException:
                self.close()
                raise
            if self._openings == before:
                raise Closed

    def close(self) -> None:
        """Make every wait that has not succeeded, now or later, raise `Closed`."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
