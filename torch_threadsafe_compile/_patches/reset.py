"""What `torch._dynamo.reset()` clears under other threads (every release; cache entries to 2.15).

Dynamo's C code holds plain pointers to a function's cache while it checks guards or waits to
compile, so freeing the cache, or an entry whose module has died, crashes the process. While other
threads are inside compiled calls, entries are now only marked dead, and what they held lives until
those calls return. Calls pay nothing: the thread that resets finds them on the stacks.
"""

import contextlib
import sys
from collections.abc import Callable, Iterable
from types import CodeType, FrameType, ModuleType
from typing import Any

from .._mechanisms.edits import WrapFunction, hide_from_dynamo
from .._mechanisms.restarts import again_if_disturbed
from .._mechanisms.stacks import call_unless_moved, frames_from, other_threads_frames
from .._mechanisms.threads import single_threaded
from .._patch import Edit, Patch, require
from .first_call import dead_guards, on_the_way


def _users_of_caches(innermost: Iterable[FrameType]) -> list[FrameType]:
    """For each thread that may hold a pointer into a cache, a frame that outlasts the pointer."""
    eval_frame = vars(sys.modules["torch._dynamo.eval_frame"])

    def is_user(frame: FrameType) -> bool:
        is_call = frame.f_globals is eval_frame and frame.f_code.co_name == "compile_wrapper"
        return is_call or frame.f_code is _invalidate.__code__

    outermost = (next(filter(is_user, reversed(frames_from(top))), None) for top in innermost)
    return list(filter(None, outermost))


def _keep_for_users(contents: object) -> None:
    for frame in _users_of_caches(other_threads_frames().values()):
        frame.f_locals.setdefault("_threadsafe_kept", []).append(contents)


def _contents(entry: Any) -> tuple[object, ...]:
    return entry.guard_manager, entry.code, entry.compile_id, getattr(entry, "backend", None)


def _reset_code(reset: Callable[[CodeType], None], _self: None, args: Any, kwargs: Any) -> None:
    if len(args) != 1 or not isinstance(code := args[0], CodeType):
        return reset(*args, **kwargs)
    in_c = sys.modules["torch"]._C._dynamo.eval_frame
    with sys.modules["torch._dynamo.convert_frame"].compile_lock:
        for result in on_the_way(code):
            result.guard_manager = dead_guards()
        innermost = other_threads_frames()
        entries = in_c._debug_get_cache_entry_list(code)
        # With these held, freeing the cache runs no finalizer, in which threads could switch.
        contents = list(map(_contents, entries))
        if not _users_of_caches(innermost.values()) and call_unless_moved(innermost, reset, code):
            return None
        for entry in entries:
            if (cache := entry.guard_manager.extra_state) is not None:
                cache.invalidate(entry, dead_guards())
                entry.update_diff_guard_root_manager()
            else:  # invalidated before, but still counted toward the limits
                dead = dead_guards()
                entry.guard_manager.invalidation_reason = dead.invalidation_reason
                entry.guard_manager.id_matched_objs = dead.id_matched_objs
        default = in_c._FrameAction.DEFAULT
        in_c.set_code_exec_strategy(code, in_c._FrameExecStrategy(default, default))
        if contents:
            _keep_for_users(contents)
    return None


def _invalidate(invalidate: Callable[..., None], manager: Any, args: Any, kwargs: Any) -> None:
    """Runs in any thread, when an object that a guard names is collected."""
    entry = getattr(getattr(manager, "guard_manager", None), "cache_entry", None)
    contents = entry and _contents(entry)
    invalidate(*args, **kwargs)
    if contents:
        _keep_for_users(contents)


def _clear_callbacks(clear: Callable[[], None], _handler: object, args: Any, kwargs: Any) -> None:
    """It clears, and then asserts that no thread compiles a backward graph or tunes a kernel."""
    with contextlib.suppress(*() if single_threaded() else [AssertionError]):
        clear(*args, **kwargs)


def _plan(dynamo: ModuleType) -> list[Edit]:
    handler = require(require(dynamo, "callback"), "CompilationCallbackHandler")
    edits: list[Edit] = [
        WrapFunction(handler, "clear", _clear_callbacks),
        # Every `torch.compile(...)` adds to the dict that this goes through.
        WrapFunction(dynamo, "_reset_guarded_backend_cache", again_if_disturbed),
    ]
    in_c = sys.modules["torch"]._C._dynamo.eval_frame
    if "_invalidate_cache_entry" in vars(dynamo.guards):  # lookups own what they use
        return edits
    require(require(in_c, "_ExtraState"), "invalidate")
    owners = (dynamo, dynamo.eval_frame, dynamo.decorators, in_c)
    edits += [WrapFunction(o, "reset_code", _reset_code) for o in owners if "reset_code" in vars(o)]
    edits.append(WrapFunction(dynamo.guards.CheckFunctionManager, "invalidate", _invalidate))
    hide_from_dynamo(_reset_code, _invalidate, _clear_callbacks, with_callees=True)
    return edits


_RELIED_ON = (
    "torch._dynamo:reset",
    "torch._dynamo:reset_code_caches",
)
PATCH = Patch(
    "reset", "torch._dynamo", _plan, emulates=True, depends_on=_RELIED_ON, needs=("first_call",)
)
