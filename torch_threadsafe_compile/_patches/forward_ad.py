"""Forward AD's level and `jvp`'s count of nested calls (every release).

C++ has one level for all threads, and leaving it drops every tangent, so overlapping calls of `jvp`
return zeros. Python's counters are now per thread. Calls of `torch.func.jvp` share the level, since
their tangents go with their wrappers. A plain `dual_level` has it alone, and others wait.
"""

import sys
import threading
from collections.abc import Callable
from typing import Any

from .._mechanisms.edits import Actions, WrapFunction, hide_from_dynamo
from .._mechanisms.fair_lock import Hold, StrictLock
from .._mechanisms.inherited import Inherited
from .._mechanisms.per_thread import per_thread_globals
from .._mechanisms.threads import after_fork, single_threaded
from .._patch import Edit, Patch

_mutex = threading.RLock()
after_fork(lambda: _mutex._at_fork_reinit())  # type: ignore[attr-defined]


class _Level:
    """The first thread in enters C++'s level, and the last out leaves it, both under `_mutex`."""

    def __init__(self, torch_c: Any) -> None:
        self._functorch, self._leave = torch_c._functorch, torch_c._exit_dual_level
        self._lock, self._mine = StrictLock("forward AD"), Inherited[list[Hold]](list)
        self._users: set[Hold] = set()

    def enter(self, enter: Callable[[], int], _self: None, _args: Any, _kwargs: Any) -> int:
        if mine := self._mine.get():
            return enter()  # which refuses to nest
        transform = self._functorch.peek_interpreter_stack()
        is_jvp = transform is not None and transform.key() == self._functorch.TransformType.Jvp
        hold = Hold("jvp" if is_jvp else None)
        try:
            self._lock.acquire(hold)
            with _mutex:
                if self._users and self._users.isdisjoint(self._lock.holds()):
                    self._users.clear()  # they were left behind by a fork
                    self._leave(level=0)
                if not self._users:
                    enter()
                self._users.add(hold)
            mine.append(hold)
        except BaseException:
            self._lock.release(hold)
            raise
        return 0

    def exit(self, leave: Callable[..., None], _self: None, args: Any, kwargs: Any) -> None:
        if not (mine := self._mine.peek()):  # entered before `enable()`
            leave(*args, **kwargs)
            return
        hold = mine.pop()
        try:
            with _mutex:
                self._users.discard(hold)
                if not self._users:
                    leave(*args, **kwargs)
        finally:
            self._lock.release(hold)


def _plan(torch: Any) -> list[Edit]:
    level = _Level(torch._C)
    owner, suffix = sys.modules.get("torch._functorch.predispatch"), "_impl"
    if not hasattr(owner, "_enter_dual_level_impl"):
        owner, suffix = torch._C, ""
    counters = [
        (torch.autograd.forward_ad, "_current_level", -1),
        (torch._functorch.eager_transforms, "JVP_NESTING", 0),
    ]

    def adopt_open_level() -> None:
        for module, name, idle in counters:
            if (value := vars(module)[name]) != idle and single_threaded():
                vars(module)[name] = idle
                setattr(module, name, value)

    edits: list[Edit] = []
    for module, name, idle in counters:
        edits += per_thread_globals(module, {name: idle}, inherited=True)
    edits += [
        Actions(adopt_open_level, lambda: None),
        WrapFunction(owner, f"_exit_dual_level{suffix}", level.exit),
        WrapFunction(owner, f"_enter_dual_level{suffix}", level.enter),
    ]
    hide_from_dynamo(_Level.enter, _Level.exit, with_callees=True)
    return edits


PATCH = Patch("forward_ad", "torch", _plan)
