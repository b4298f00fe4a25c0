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
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, TypeVar

from . import tasks
from .counters import log
from .edits import View
from .tasks import Scope, Task
from .threads import SoleThread, single_threaded

T = TypeVar("T")
_MOST_JUMPS = 10_000  # a state that is kept for good must not collect them for good
_TOO_MANY_JUMPS = (
    f"Other threads drew random numbers between more than {_MOST_JUMPS} of the draws that are now "
    "being repeated, so a checkpoint's gradients may be wrong. Seed each thread."
)


@dataclass(eq=False)
class _Stream:
    state: Any = None  # out of date while the real generator holds the stream
    parent_was: bytes | None = None  # the state of the stream that it branched from, at that time
    is_scratch: bool = False  # a compile's, which leaves the real generator after each use
    saves: dict[int, "_Save"] = field(default_factory=dict)
    replay: "_Replay | None" = None

    def interrupt(self) -> None:
        for save in list(self.saves.values()):
            save.is_interrupted = True


@dataclass(eq=False)
class _Save:
    """A state that a task has read, and how to repeat that task's draws from there.

    Where others share the stream, the state alone is not enough. `jumps` has the state at each of
    the task's draws that came after someone else's.
    """

    generator: "DefaultGenerator"
    stream: _Stream
    worker: Task
    content: bytes
    draws: int = 0
    jumps: dict[int, Any] = field(default_factory=dict)
    is_interrupted: bool = False


@dataclass(eq=False)
class _Replay:
    draws: int
    jumps: dict[int, Any]
    worker: Task
    done: int = 0


_saves: dict[int, _Save] = {}  # by the id of the tensor, while that lives


class DefaultGenerator:
    """Has the methods of `real`, for the current task's stream. `lock` guards all the streams."""

    def __init__(
        self, real: Any, is_capturing: Callable[[], bool], on_contention: Callable[[], None]
    ) -> None:
        self.real, self.lock = real, threading.RLock()
        self._is_capturing, self._on_contention = is_capturing, on_contention
        self._main = self._loaded = _Stream()

    def draw(self, operator: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
        """Run a random operator. Every draw comes here, so the usual case is kept short."""
        task = tasks.here.task or tasks.current()
        with self.lock:
            stream = self._stream_of(task)
            if stream is self._loaded and not (stream.saves or stream.replay):
                return operator(*args, **kwargs) if kwargs else operator(*args)
            result: T = self.use(self._count_and_draw, task.worker, operator, args, kwargs)
            return result

    def use(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call `function` while the real generator holds this task's stream."""
        with self.lock:
            if self._is_capturing():  # a CUDA graph takes its numbers when it is replayed
                return function(*args, **kwargs)
            task = tasks.current()
            own = task.worker.streams.get(self)
            if own and own.replay and own.replay.done == own.replay.draws:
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
            if own.parent_was == _content(self.real.get_state()):
                self.real.set_state(own.state)
                inherited.interrupt()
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

    def _count_and_draw(self, worker: Task, operator: Callable[..., T], args: Any, kw: Any) -> T:
        if self._is_capturing():
            return operator(*args, **kw)
        stream = self._loaded
        if (replay := stream.replay) and replay.worker is worker:
            if replay.done in replay.jumps:
                self.real.set_state(replay.jumps[replay.done])
                stream.interrupt()
            elif replay.done == replay.draws and len(replay.jumps) == _MOST_JUMPS:
                log.warning(_TOO_MANY_JUMPS)
            replay.done += 1
        for save in list(stream.saves.values()):
            if save.worker is not worker:
                save.is_interrupted = True
            elif len(save.jumps) < _MOST_JUMPS:
                if save.is_interrupted:
                    save.jumps[save.draws], save.is_interrupted = self.real.get_state(), False
                save.draws += 1
        return operator(*args, **kw)

    def _save(self) -> Any:
        self._note_contention()
        state = self.real.get_state()
        save = _Save(self, self._loaded, tasks.current().worker, _content(state))
        _saves[id(state)] = save.stream.saves[id(state)] = save
        weakref.finalize(state, _forget, id(state)).atexit = False
        return state

    def _restore(self, state: Any) -> Any:
        result = self._reseed(self.real.set_state, state)
        save, owner = _saves.get(id(state)), self._owner()
        if not save or save.stream is self._loaded or save.content != _content(state):
            return result
        # A task that goes back on a stream that it shares has not seeded. It repeats its own draws.
        goes_back = save.worker is owner and save.stream is self._stream_of(owner.parent)
        if goes_back or isinstance(owner, Scope):
            self._loaded.replay = _Replay(save.draws, dict(save.jumps), owner.worker)
            if save.jumps or save.is_interrupted:
                self._loaded.parent_was = None
        return result

    def _reseed(self, setter: Callable[..., T], *args: Any) -> T:
        owner = self._owner()
        if owner is tasks.MAIN or self in owner.streams:
            result = setter(*args)
            self._loaded.replay = None
            for key, save in list(self._loaded.saves.items()):
                save.is_interrupted = True
                if save.worker is owner.worker:  # what it draws next is nothing to repeat
                    self._loaded.saves.pop(key, None)
            return result
        self._note_contention()
        tasks.share_with_autograd()
        self._loaded.state = before = self.real.get_state()
        result = setter(*args)
        self._loaded = owner.streams[self] = _Stream(parent_was=_content(before))
        return result

    def _owner(self) -> Task:
        """Whose stream a seed would set."""
        return next(t for t in tasks.current().lineage() if self in t.streams or t is t.worker)

    def _note_contention(self) -> None:
        if tasks.current() is tasks.starter() and not single_threaded():
            self._on_contention()


class Fork:
    """A saved state that gives its task a copy of the stream, until `restore` drops the copy."""

    def __init__(self, read: Callable[..., Any], *args: Any, for_compile: bool) -> None:
        self._scope, self._for_compile = Scope(is_inherited=not for_compile), for_compile
        self._state, self._sole_thread = read(*args), SoleThread()
        save = _forget(id(self._state))
        self._generator = save.generator if save else None
        if self._generator:
            is_scratch = for_compile and not single_threaded()
            self._scope.streams[self._generator] = _Stream(self._state, is_scratch=is_scratch)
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


def _forget(key: int) -> _Save | None:
    if save := _saves.pop(key, None):
        save.stream.saves.pop(key, None)
    return save


def _content(state: Any) -> bytes:
    with sys.modules["torch"]._C.DisableTorchFunction():
        return ctypes.string_at(state.data_ptr(), state.numel())
