"""Several streams of random numbers from one of torch's default generators.

The real generator holds the stream that was used last, and the others wait as saved states. So code
that reaches it directly, as a C++ extension does, finds what it would on stock torch for as long as
threads do not overlap.
"""

import ctypes
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeVar

from . import tasks
from .edits import View
from .rng_replay import DrawLog, Replay, Save
from .tasks import Scope, Task
from .threads import SoleThread, single_threaded

T = TypeVar("T")


@dataclass(eq=False)
class _Stream:
    state: Any = None  # out of date while the real generator holds the stream
    parent_was: bytes | None = None  # the state of the stream that it branched from, at that time
    is_scratch: bool = False  # a compile's, which leaves the real generator after each use
    seeded_at: int = -1
    replay: Replay | None = None


_saves: dict[int, Save] = {}  # by the id of the tensor, while that lives


class DefaultGenerator:
    """Has the methods of `real`, for the current task's stream. `lock` guards all the streams."""

    def __init__(
        self, real: Any, is_capturing: Callable[[], bool], on_contention: Callable[[], None]
    ) -> None:
        self.real, self.lock = real, threading.RLock()
        self._is_capturing, self._on_contention = is_capturing, on_contention
        self._main = self._loaded = _Stream()
        self._logs: weakref.WeakValueDictionary[Task, DrawLog] = weakref.WeakValueDictionary()
        self._has_logs = vars(self._logs)["data"]  # quicker to ask

    def draw(self, operator: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
        """Run a random operator. Every draw comes here, so the usual case is kept short."""
        task = tasks.here.task or tasks.current()
        with self.lock:
            stream = self._stream_of(task)
            if stream is self._loaded and not (self._has_logs or stream.replay):
                return operator(*args, **kwargs) if kwargs else operator(*args)
            result: T = self.use(self._step_and_draw, operator, args, kwargs)
            return result

    def use(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call `function` while the real generator holds this task's stream."""
        with self.lock:
            if self._is_capturing():  # a CUDA graph takes its numbers when it is replayed
                return function(*args, **kwargs)
            task = tasks.current()
            own = task.worker.streams.get(self)
            if own and own.replay and own.replay.has_caught_up():
                self.hand_back(task.worker)
                task.worker.streams.pop(self, None)
            earlier = self._loaded
            self._load(stream := self._stream_of(task))
            try:
                return function(*args, **kwargs)
            finally:
                if stream.is_scratch:
                    self._load(earlier)

    def initial_seed(self) -> int:
        return self.use(self.real.initial_seed)  # type: ignore[no-any-return]

    def get_state(self) -> Any:
        return self.use(self._save)

    def set_state(self, state: Any) -> Any:
        return self.use(self._restore, state)

    def manual_seed(self, seed: int) -> Any:
        return self.use(self._reseed, self.real.manual_seed, seed)

    def seed(self) -> Any:
        return self.use(self._reseed, self.real.seed)

    def hand_back(self, task: Task) -> None:
        """Make the task's stream its starter's, unless that one has moved on meanwhile."""
        with self.lock:
            own, inherited = task.streams[self], self._stream_of(task.parent)
            self._load(inherited)
            has_moved_on = own.parent_was != _content(self.real.get_state())
            if not has_moved_on and (own.replay or inherited.seeded_at < task.began):
                self.real.set_state(own.state)
                self._note_move(task)
                del task.streams[self]

    def _stream_of(self, task: Task | None) -> _Stream:
        while task:
            stream: _Stream | None = task.streams.get(self)
            if stream:
                return stream
            task = task.parent
        return self._main

    def _load(self, stream: _Stream) -> None:
        if stream is not self._loaded:
            self._loaded.state = self.real.get_state()
            self._loaded = _Stream()  # in case of Ctrl-C
            self.real.set_state(stream.state)
            self._loaded = stream

    def _step_and_draw(self, operator: Callable[..., T], args: Any, kwargs: Any) -> T:
        if not self._is_capturing():
            self._step(owner := self._owner(), is_draw=True)
            self._note_move(owner, but=owner)
        return operator(*args, **kwargs)

    def _step(self, owner: Task, *, is_draw: bool) -> None:
        replay = self._loaded.replay
        if replay and replay.owner is owner and (state := replay.step(is_draw)) is not None:
            self.real.set_state(state)
            self._note_move(owner)
        if log := self._logs.get(owner):
            log.step(is_draw, self._loaded, self.real)

    def _note_move(self, by: Task, but: Task | None = None) -> None:
        for reference in self._logs.valuerefs():
            if (log := reference()) and log.owner is not but:
                log.note_move(self._loaded, by)

    def _save(self) -> Any:
        task, owner = tasks.current(), self._owner()
        is_for_compile = task is not tasks.starter()
        if not is_for_compile:
            self._note_contention()
            self._step(owner, is_draw=False)
        state = self.real.get_state()
        if isinstance(task, Scope) and task.is_opening:
            is_scratch = is_for_compile and not single_threaded()
            task.streams[self] = _Stream(state, is_scratch=is_scratch)
            return state
        log = self._logs.setdefault(owner, DrawLog(owner, self._loaded))
        save = _saves[id(state)] = log.save(_content(state))
        weakref.finalize(state, _saves.pop, id(state), None).atexit = False
        if not self._has_own_stream(owner):
            owner.latest_saves[self] = save
        return state

    def _restore(self, state: Any) -> Any:
        result = self._reseed(self.real.set_state, state)
        owner, content = self._owner(), _content(self.real.get_state())
        saves = _saves.get(id(state)), owner.latest_saves.get(self)  # it may be a copy of that
        save = next((it for it in saves if it and it.content == content), None)
        if not save or save.stream is self._loaded:
            return result
        if isinstance(owner, Scope):  # as for a checkpoint's recomputation
            self._loaded.replay = Replay(save, owner, with_jumps=True)
        elif save.log.owner is owner and save.stream is self._stream_of(owner.parent):
            # A task that goes back on a stream that it shares has not seeded, and will rejoin it.
            is_disturbed = save.log.stranger_at > save.at
            self._loaded.replay = Replay(save, owner, with_jumps=is_disturbed)
            if is_disturbed:
                self._loaded.parent_was = None
        return result

    def _reseed(self, setter: Callable[..., T], *args: Any) -> T:
        owner = self._owner()
        if self._has_own_stream(owner):
            result = setter(*args)
            self._note_move(owner, but=owner)
            replay = self._loaded.replay
            if not (isinstance(owner, Scope) and replay and replay.expects_reseed()):
                self._loaded.replay = None
        else:
            self._note_contention()
            tasks.share_with_autograd()
            self._loaded.state = before = self.real.get_state()
            result = setter(*args)
            self._loaded = owner.streams[self] = _Stream(parent_was=_content(before))
        self._loaded.seeded_at = next(tasks.ticks)
        if log := self._logs.get(owner):
            log.note_reseed(self._loaded)
        return result

    def _has_own_stream(self, task: Task) -> bool:
        return task is tasks.MAIN or self in task.streams

    def _owner(self) -> Task:
        """Whose stream a seed would set."""
        task = tasks.current()
        while task is not task.worker and self not in task.streams and task.parent:
            task = task.parent
        return task

    def _note_contention(self) -> None:
        if not single_threaded():
            self._on_contention()


class Fork:
    """A saved state that gives its task a copy of the stream, until `restore` drops the copy."""

    def __init__(self, read: Callable[..., Any], *args: Any, for_compile: bool) -> None:
        self._scope, self._for_compile = Scope(is_inherited=not for_compile), for_compile
        self._state, self._sole_thread = read(*args), SoleThread()
        self._scope.is_opening = False
        self._generator = next(iter(self._scope.streams), None)
        if self._generator:
            self._generator.use(_nothing)

    def restore(self, write: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        # Of a generator that has no streams, a compile must not rewind other threads' draws.
        if self._generator or not self._for_compile or self._sole_thread.is_still_alone():
            write(self._state, *args, **kwargs)
        self._scope.end()
        if self._generator:
            self._generator.use(_nothing)

    def __del__(self) -> None:
        self._scope.end()  # if torch raised before it could restore

    def __getattr__(self, name: str) -> Any:
        return getattr(self._state, name)


def forking(torch: ModuleType, *, for_compile: bool) -> dict[str, Any]:
    """The members of a view of `torch` in which to save a generator's state is to fork it."""

    def stand_ins(module: ModuleType) -> dict[str, Any]:
        def save(*args: Any) -> Fork:
            return Fork(module.get_rng_state, *args, for_compile=for_compile)

        def restore(fork: Fork, *args: Any) -> None:
            fork.restore(module.set_rng_state, *args)

        return {"get_rng_state": save, "set_rng_state": restore}

    def device(module: ModuleType) -> View:
        return View(module, **stand_ins(module))

    return {
        **stand_ins(torch),
        **{name: device(getattr(torch, name)) for name in ("random", "cuda", "xpu")},
        "get_device_module": lambda kind: device(torch.get_device_module(kind)),
        "clone": lambda state: state if isinstance(state, Fork) else torch.clone(state),
    }


def _nothing() -> None:
    pass


def _content(state: Any) -> bytes:
    with sys.modules["torch"]._C.DisableTorchFunction():
        return ctypes.string_at(state.data_ptr(), state.numel())
