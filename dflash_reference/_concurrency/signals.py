"""Stops a run on a signal, at a point where its state is whole."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator

from .._base.errors import Terminated
from .._base.heartbeat import Heartbeat

# Launchers pass on a signal that the whole process group has just had.
_ECHO_SECONDS = 1.0


class Signals:
    """Turns a signal to stop into an exception at the main thread's next safe point."""

    def __init__(self, heartbeat: Heartbeat) -> None:
        self._heartbeat = heartbeat
        self._first_time = 0.0
        self._received: BaseException | None = None
        self._is_stopping = self.is_urgent = False

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        """Install the handlers. One that the program has set stays in charge, and so does nohup."""
        usual = {
            # A script's background jobs start with this one ignored.
            "SIGINT": (signal.SIG_DFL, signal.SIG_IGN, signal.default_int_handler),
            "SIGTERM": (signal.SIG_DFL,),
            "SIGHUP": (signal.SIG_DFL,),
        }
        is_main = threading.current_thread() is threading.main_thread()
        with contextlib.ExitStack() as handlers:
            for number in signal.Signals if is_main else ():
                if number.name in usual and signal.getsignal(number) in usual[number.name]:
                    handlers.callback(signal.signal, number, signal.signal(number, self._handle))
            yield
        if self._received:  # after the last safe point
            raise self._received

    def stop_raising(self) -> None:
        """Defer signals from now on: the run is ending anyway, and its last save must finish."""
        self._is_stopping = True
        self._heartbeat.interruption = None

    def _handle(self, number: int, _frame: object) -> None:
        is_keyboard = number == signal.SIGINT
        if self._received is None:
            self._first_time = time.monotonic()
            self._received = KeyboardInterrupt() if is_keyboard else Terminated(128 + number)
            if not self._is_stopping:
                self._heartbeat.interruption = self._received
        elif is_keyboard and time.monotonic() - self._first_time > _ECHO_SECONDS:
            self.is_urgent = True
            raise KeyboardInterrupt
