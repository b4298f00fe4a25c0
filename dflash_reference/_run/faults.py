"""Signals, and what to tell the user when a run ends early."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator

import torch

from .._errors import InputError, RunError, Terminated
from .._runtime.pulse import Pulse

# Launchers pass on a signal that the whole process group has just had.
_ECHO_SECONDS = 1.0
_MEMORY_REMEDIES = {
    "target": "lower --max-length, --queue-gib or --keep-gib, or give drafters their own GPUs",
    "drafter": "lower --chunk-slots, give --checkpointing, or add --drafter-devices",
}


class Signals:
    """Turns a signal to stop into an exception at the main thread's next safe point."""

    def __init__(self, pulse: Pulse) -> None:
        self._pulse = pulse
        self._first_time = 0.0
        self._received: BaseException | None = None
        self._is_stopping = self.is_urgent = False

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        """A handler that the program has set stays in charge, and so does nohup."""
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
        """The run is ending anyway, and its last save must finish."""
        self._is_stopping = True
        self._pulse.interruption = None

    def _handle(self, number: int, _frame: object) -> None:
        is_keyboard = number == signal.SIGINT
        if self._received is None:
            self._first_time = time.monotonic()
            self._received = KeyboardInterrupt() if is_keyboard else Terminated(number)
            if not self._is_stopping:
                self._pulse.interruption = self._received
        elif is_keyboard and time.monotonic() - self._first_time > _ECHO_SECONDS:
            self.is_urgent = True
            raise KeyboardInterrupt


def remedy_for(error: BaseException) -> str | None:
    """For an error that does not hold its own."""
    if isinstance(error, FloatingPointError):
        return (
            "If it recurs at once, move the newest checkpoint away, to go on from an earlier one."
        )
    if not isinstance(error, Exception) or isinstance(error, InputError | RunError):
        return None
    is_memory = isinstance(error, MemoryError | torch.OutOfMemoryError)
    if not is_memory and not any(
        text in str(error) for text in ("out of memory", "allocate memory")
    ):
        return "Remedy: correct the cause above. `dflash-reference doctor` checks the GPUs."
    notes = " ".join(getattr(error, "__notes__", ()))
    stages = [stage for stage in _MEMORY_REMEDIES if f"thread {stage}-" in notes]
    general = "lower --queue-gib or --keep-gib for host memory, and --chunk-slots for a GPU's"
    return f"Remedy: memory ran out, so {_MEMORY_REMEDIES[stages[0]] if stages else general}."
