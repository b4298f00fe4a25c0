"""Each thread's signs of life, and the points at which it can safely be interrupted."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator

_POLL_SECONDS = 0.1


class Pulse:
    """Its thread writes `beats` and `is_waiting`. Any thread may set `interruption`."""

    def __init__(self, thread: threading.Thread, family: list["Pulse"]) -> None:
        self.thread, self.family = thread, family
        self.beats, self.is_waiting = 0, False
        self.interruption: BaseException | None = None

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        """Make it the calling thread's."""
        token = _own.set(self)
        self.family.append(self)
        try:
            yield
        finally:
            self.family.remove(self)
            _own.reset(token)

    def raise_interruption(self) -> None:
        if error := self.interruption:
            self.interruption = None
            raise error


_own: contextvars.ContextVar[Pulse] = contextvars.ContextVar("pulse")


def _own_pulse() -> Pulse:
    return _own.get(None) or Pulse(threading.current_thread(), [])


def start_thread(name: str, work: Callable[[], None]) -> Pulse:
    """The new thread joins the caller's family."""

    def run() -> None:
        with pulse.taken():
            work()

    # From torch 2.12, compiler settings live in context variables, which threads start without.
    in_context = contextvars.copy_context().run
    thread = threading.Thread(target=in_context, args=(run,), name=name, daemon=True)
    pulse = Pulse(thread, _own_pulse().family)
    thread.start()
    return pulse


def beat() -> None:
    """Note progress, and stop here if asked to."""
    pulse = _own_pulse()
    pulse.beats += 1
    pulse.raise_interruption()


def wait_until(attempt: Callable[[float], object]) -> None:
    """Wait for someone else. `attempt` blocks for up to so many seconds, and is true when done."""
    pulse = _own_pulse()
    pulse.is_waiting = True
    try:
        while not attempt(_POLL_SECONDS):
            pulse.raise_interruption()
    finally:
        pulse.beats += 1
        pulse.is_waiting = False
