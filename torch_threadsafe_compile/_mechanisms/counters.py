"""Counts of waits, restarted compiles and collisions, for `stats()`."""

import contextlib
import copy
import logging
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any, TypedDict

from .threads import after_fork

log = logging.getLogger("torch_threadsafe_compile")

_MOST_ROWS = 1000  # of each kind: a server may start a thread for every request
_OTHERS = "(others)"
_LOGGED_SECONDS = 1.0


class Wait(TypedDict):
    thread: str
    lock: str
    holder: str
    count: int
    seconds: float
    longest_seconds: float


class Restart(TypedDict):
    function: str
    reason: str
    count: int


class Collision(TypedDict):
    state: str
    thread: str
    other_thread: str
    count: int


class Stats(TypedDict):
    waits: list[Wait]
    restarts: list[Restart]
    collisions: list[Collision]


_lock = threading.RLock()  # guards the rows
_rows: dict[str, dict[tuple[str, ...], Any]] = {kind: {} for kind in Stats.__annotations__}
_under_way: dict[int, tuple[Any, float]] = {}  # by thread: its wait's row, and when it began


def _count(kind: str, kept: str, **names: str) -> Any:
    """Add one to a row. Once there are too many, new ones are told apart by the field `kept`."""
    rows = _rows[kind]
    if len(rows) >= _MOST_ROWS and tuple(names.values()) not in rows:
        names = {field: name if field == kept else _OTHERS for field, name in names.items()}
    row = rows.setdefault(tuple(names.values()), {**names, "count": 0})
    row["count"] += 1
    return row


@contextlib.contextmanager
def waiting(lock: str, holders: Iterable[int]) -> Iterator[None]:
    """Time a wait for a lock that these threads hold, and show it in profiles."""
    holder = ", ".join(sorted({_name_of(thread) for thread in holders}))
    # Unlike `record_function`, it is no operator, which a tracer in this thread would record.
    in_profile = sys.modules["torch"]._C._profiler._RecordFunctionFast
    thread = threading.current_thread().name
    with _lock:
        row = _count("waits", "lock", thread=thread, lock=lock, holder=holder)
        _add_time(row, began := time.monotonic())
        _under_way[threading.get_ident()] = row, began
    try:
        with in_profile(f"torch_threadsafe_compile: waiting for the lock for {lock}"):
            yield
    finally:
        with _lock:
            _under_way.pop(threading.get_ident(), None)
            seconds = _add_time(row, began)
        if seconds >= _LOGGED_SECONDS:
            log.info(
                "%r waited %.1f s for the lock for %s, held by %r.", thread, seconds, lock, holder
            )


def _add_time(row: Any, began: float) -> float:
    seconds = time.monotonic() - began
    row["seconds"] = row.get("seconds", 0.0) + seconds
    row["longest_seconds"] = max(row.get("longest_seconds", 0.0), seconds)
    return seconds


def count_restart(function: str, reason: str) -> None:
    log.debug("Starting %s again: %s", function, reason)
    with _lock:
        _count("restarts", "", function=function, reason=reason)


def count_collision(state: str, other_thread: str) -> None:
    thread = threading.current_thread().name
    with _lock:
        _count("collisions", "state", state=state, thread=thread, other_thread=other_thread)


def snapshot() -> Stats:
    """Waits that are under way count with their time so far."""
    with _lock:
        found: Any
        found, under_way = copy.deepcopy((_rows, _under_way))
    for row, began in under_way.values():
        _add_time(row, began)
    found = {kind: list(rows.values()) for kind, rows in found.items()}
    found["waits"].sort(key=lambda row: -row["seconds"])
    return found  # type: ignore[no-any-return]


def _name_of(ident: int) -> str:
    thread = vars(threading)["_active"].get(ident)
    return str(thread.name if thread else ident)


def _start_afresh() -> None:
    _lock._at_fork_reinit()  # type: ignore[attr-defined]
    _under_way.clear()
    for rows in _rows.values():
        rows.clear()


after_fork(_start_afresh)
