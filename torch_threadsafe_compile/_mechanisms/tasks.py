"""Which thread or pool task is running, and who started it."""

import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from .inherited import Inherited
from .threads import is_autograd_thread

T = TypeVar("T")
ticks = itertools.count()  # orders events among threads


class Task:
    """The work of one thread, or one call that a thread pool makes."""

    def __init__(self, parent: "Task | None", began: int | None = None) -> None:
        self.parent, self.began, self.has_ended = parent, began or next(ticks), False
        self.worker = self  # in a scope, the task that entered it
        self.streams: dict[Any, Any] = {}  # of random numbers, by generator
        self.latest_saves: dict[Any, Any] = {}  # of states of the streams that it shares
        task: Task | None = self
        while task:  # skip those that ended, or a timer that starts the next would keep them all
            while task.parent and task.parent.has_ended and not task.parent.streams:
                task.parent = task.parent.parent
            task = task.parent

    def lineage(self) -> Iterator["Task"]:
        task: Task | None = self
        while task:
            yield task
            task = task.parent

    def end(self) -> None:
        for generator in list(self.streams):
            generator.hand_back(self)
        self.latest_saves.clear()
        self.has_ended = True


class Scope(Task):
    """A stretch of the current task that has random numbers of its own."""

    is_opening = True  # the generator whose state is read next is the one

    def __init__(self, *, is_inherited: bool) -> None:
        super().__init__(current())
        self.worker, self.is_inherited = current().worker, is_inherited
        share_with_autograd()
        self._outer, here.task = here.task, self

    def end(self) -> None:
        self.streams.clear()
        self.has_ended = True
        while isinstance(scope := here.task, Scope) and scope.has_ended:
            here.task = scope._outer


class _Here(threading.local):
    task: Task | None = None


MAIN = Task(None)
here = _Here()
_callers: Inherited[dict[str, Any]] | None = None


def current() -> Task:
    """The innermost task or scope. In autograd's threads, it is that of `backward`'s caller."""
    if task := here.task:
        return task
    if is_autograd_thread():
        caller = _callers.peek() if _callers else None
        return (caller or {}).get("task") or MAIN
    thread = threading.current_thread()
    is_main = thread is threading.main_thread()
    task = here.task = vars(thread).get("_threadsafe_task") or (MAIN if is_main else Task(MAIN))
    return task


def share_with_autograd() -> None:
    """Let backward passes that this thread starts from now on see its task."""
    global _callers
    _callers = _callers or Inherited(lambda: vars(here))
    if not is_autograd_thread():
        _callers.get()


def starter() -> Task:
    """The parent of a thread that is started now, or of a task that is submitted now."""
    task = current()
    while isinstance(task, Scope) and not task.is_inherited and task.parent:
        task = task.parent
    return task


def note_start(thread: threading.Thread) -> None:
    vars(thread)["_threadsafe_task"] = Task(starter())


def note_end() -> None:
    noted = vars(threading.current_thread()).pop("_threadsafe_task", None)
    if task := here.task or noted:
        task.worker.end()


def run_as(task: Task, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    earlier, here.task = here.task, task
    try:
        return function(*args, **kwargs)
    finally:
        here.task = earlier


def for_pool(function: Callable[..., T]) -> Callable[..., T]:
    """Make each call of a function that is submitted now a task."""
    submitter, submitted_at = starter(), next(ticks)

    def run(*args: Any, **kwargs: Any) -> T:
        # A seed from the pool's initializer outranks the submitter's.
        task = Task(current() if current().streams else submitter, submitted_at)
        try:
            return run_as(task, function, *args, **kwargs)
        finally:
            task.end()

    return run
