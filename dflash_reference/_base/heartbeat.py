"""Each thread's signs of life, and the points at which it can safely be interrupted."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator

_POLL_SECONDS = 0.1


class Heartbeat:
    """Its thread writes `beats` and `is_waiting`. Any thread may set `interruption`."""

    def __init__(self, thread: threading.Thread, watched: list["Heartbeat"]) -> None:
        self.thread, self.watched = thread, watched
        self.beats, self.is_waiting = 0, False
        self.interruption: BaseException | None = None

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        """Make it the calling thread's."""
        token = _own.set(self)
        self.watched.append(self)
        try:
            yield
        finally:
            self.watched.remove(self)
            _own.reset(token)

    def raise_interruption(self) -> None:
        if error := self.interruption:
            self.interruption = None
            raise error


_own: contextvars.ContextVar[Heartbeat] = contextvars.ContextVar("heartbeat")


def _own_heartbeat() -> Heartbeat:
    return _own.get(None) or Heartbeat(threading.current_thread(), [])


def start_thread(name: str, work: Callable[[], None]) -> Heartbeat:
    """The new thread joins the caller's watched."""

    def run() -> None:
        with heartbeat.taken():
            work()

    # From torch 2.12, compiler settings live in context variables, which threads start without.
    in_context = contextvars.copy_context().run
    thread = threading.Thread(target=in_context, args=(run,), name=name, daemon=True)
    heartbeat = Heartbeat(thread, _own_heartbeat().watched)
    thread.start()
    return heartbeat


def beat() -> None:
    """Note progress, and stop here if asked to."""
    heartbeat = _own_heartbeat()
    heartbeat.beats += 1
    heartbeat.raise_interruption()


def wait_until(attempt: Callable[[float], object]) -> None:
    """Wait for someone else. `attempt` blocks for up to so many seconds, and is true when done."""
    heartbeat = _own_heartbeat()
    heartbeat.is_waiting = True
    try:
        while not attempt(_POLL_SECONDS):
            heartbeat.raise_interruption()
    finally:
        heartbeat.beats += 1
        heartbeat.is_waiting = False
