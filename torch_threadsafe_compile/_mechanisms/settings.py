"""Who changes the settings that C++ keeps for the whole process, and reports of collisions."""

import threading
from typing import NamedTuple

from . import serialized, tasks
from .counters import count_collision, log
from .global_lock import GLOBAL_LOCK
from .threads import single_threaded

_REMEDY = "Set it once, before threads start, or give each setting a process of its own."


class _Claim(NamedTuple):
    """A thread's assignment, which it counts on until it ends or puts back what it found."""

    task: tasks.Task
    thread: str
    at: int
    found: object
    reshapes_graphs: bool


class _Change(NamedTuple):
    at: int
    setting: str
    thread: str


_claims: dict[str, _Claim] = {}
_changes: dict[int, _Change] = {}  # each thread's latest, of the settings that shape a graph
_reported: set[str] = set()


def report_collision(state: str, other: str, what_happened: str, remedy: str = _REMEDY) -> None:
    """Count this thread's collision with the `other`, and log the first on each state."""
    count_collision(state, other)
    if (kind := state.partition(" of ")[0]) not in _reported:  # one call sets several precisions
        _reported.add(kind)
        log.warning("%s torch has one value for all threads. %s", what_happened, remedy)


def note_assignment(setting: str, before: object, after: object, *, shapes_graphs: bool) -> None:
    thread, task = threading.current_thread().name, tasks.current().worker
    if shapes_graphs and before != after:
        _changes[threading.get_ident()] = _Change(next(tasks.ticks), setting, thread)
    # Traces and serialized blocks put back what they set.
    if GLOBAL_LOCK.is_mine() or serialized.mutex._is_owned() or single_threaded():  # type: ignore[attr-defined]
        return
    claim = _claims.get(setting)
    if claim and claim.task is task:
        if after == claim.found:
            _claims.pop(setting, None)
        return
    if claim and before != after and _is_anothers(claim):
        report_collision(
            setting,
            claim.thread,
            f"Thread {thread!r} changed {setting} to {after}, while thread {claim.thread!r}, "
            f"which had set it to {before}, was still at work.",
        )
    reshapes_graphs = shapes_graphs and before != after
    _claims[setting] = _Claim(task, thread, next(tasks.ticks), before, reshapes_graphs)


def note_compile() -> None:
    """Report the settings that this thread's compile takes from another thread at work."""
    for setting, claim in list(_claims.items()):
        if claim.reshapes_graphs and _is_anothers(claim):
            report_compile_beside(setting, claim.thread)


def report_compile_beside(setting: str, changer: str) -> None:
    me = threading.current_thread().name
    report_collision(
        setting,
        changer,
        f"Thread {changer!r} changed {setting}, which a compile in thread {me!r} depends on.",
    )


def _is_anothers(claim: _Claim) -> bool:
    """Whether its task is still at work, and did not hand the value down to this one."""
    task = tasks.current().worker
    is_handed_down = claim.task is task or (claim.at < task.began and claim.task in task.lineage())
    return not (claim.task.has_ended or is_handed_down)


class Changes:
    """Tells who has changed a setting that shapes graphs since this was made."""

    def __init__(self) -> None:
        self._since = next(tasks.ticks)

    def by_this_thread(self) -> bool:
        change = _changes.get(threading.get_ident())
        return change is not None and change.at > self._since

    def by_another(self) -> _Change | None:
        others = (it for thread, it in list(_changes.items()) if thread != threading.get_ident())
        return next((change for change in others if change.at > self._since), None)
