"""Each thread's heartbeat, and the points at which it can safely be interrupted."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator

_POLL_SECONDS = 0.1


class Heartbeat:
    """One thread's progress. It sets `beats` and `is_waiting`; others may set `interruption`."""

    def __init__(self, thread: threading.Thread, watched: list["Heartbeat"]) -> None:
        self.thread, self.watched = thread, watched
        self.beats, self.is_waiting = 0, False
        self.interruption: BaseException | None = None

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        """Make this the calling thread's heartbeat, and register it with the watchdog."""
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
    """Start a daemon thread that registers with the caller's watchdog."""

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
    """Send a heartbeat, and raise the thread's interruption if it has one."""
    heartbeat = _own_heartbeat()
    heartbeat.beats += 1
    heartbeat.raise_interruption()


def wait_until(attempt: Callable[[float], object]) -> None:
    """Wait, interruptibly and not as a stall, until `attempt(timeout)` is true."""
    heartbeat = _own_heartbeat()
    heartbeat.is_waiting = True
    try:
        while not attempt(_POLL_SECONDS):
            heartbeat.raise_interruption()
    finally:
        heartbeat.beats += 1
        heartbeat.is_waiting = False


def wait_for(changed: threading.Condition, predicate: Callable[[], object]) -> None:
    wait_until(lambda seconds: changed.wait_for(predicate, seconds))
