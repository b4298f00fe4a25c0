"""Dynamo's cache lookup, made before the wait for the lock and not again (every release).

Threads that make the same first call each compile it, until they hit the recompile limit. Now each
looks again once it has the lock. C can run code only from a new cache entry, so a match comes back
behind a guard that never passes, and such entries do not count toward the limits.
"""

import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, ModuleType
from typing import Any

from .._mechanisms.edits import WrapFunction
from .._mechanisms.restarts import refresh_cells
from .._mechanisms.threads import single_threaded
from .._mechanisms.wrappers import own_function
from .._patch import Edit, Patch, Unsupported, require

_REASON = "not a compile: this entry was reset, or served one call with another thread's code"
# C enters a result in the cache only after the lock is released. Dynamo's lock guards the list.
_results: list[tuple[weakref.ref[CodeType], weakref.ref[Any]]] = []


def on_the_way(code: CodeType) -> list[Any]:
    """What has been compiled for `code`, and may not be in its cache yet."""
    return list(filter(None, [result() for source, result in _results if source() is code]))


def dead_guards() -> Any:
    """Guards that never pass, for an entry that does not count toward the limits."""
    guards = sys.modules["torch._dynamo.guards"].DeletedGuardManagerWrapper(_REASON)
    try:
        guards.root.add_lambda_guard(lambda _locals: False, [_REASON], None)
    except TypeError:  # to 2.10, a guard has no user's stack
        guards.root.add_lambda_guard(lambda _locals: False, [_REASON])
    # An entry counts toward `recompile_limit` if the frame has the objects that it names.
    guards.id_matched_objs = {"": weakref.ref(_SecondLook)}
    return guards


def _innermost_backend(backend: object) -> object:
    """The backend by which C tells cache entries apart, under Dynamo's wrappers of it."""
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    return backend


class _SecondLook:
    """Dynamo's lock guards all of this."""

    def __init__(self, convert_frame: ModuleType) -> None:
        self._in_c = sys.modules["torch"]._C._dynamo.eval_frame
        self._signature = inspect.signature(own_function(convert_frame, "_compile"))
        needed = {"code", "locals", "closure", "compiler_fn", "export", "compile_id"}
        if needed - self._signature.parameters.keys():
            raise Unsupported("_compile has other parameters")
        if dead_guards().check({}):
            raise Unsupported("a guard that never passes cannot be made")
        self._guarded_code = require(convert_frame, "GuardedCode")
        self._wrap_guarded_code = require(convert_frame, "wrap_guarded_code")
        self._distributed = sys.modules["torch._dynamo.distributed"]
        require(self._distributed, "_GUARD_PG")
        self._compile_counts = require(convert_frame, "FRAME_COMPILE_COUNTER")
        self._entries = require(self._in_c, "_debug_get_cache_entry_list")
        self._region = getattr(self._in_c, "get_eval_frame_isolate_recompiles_id", lambda: -1)
        self._compiled_for: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()

    def compile(self, compile_: Callable[..., Any], _self: None, args: Any, kwargs: Any) -> Any:
        given = self._signature.bind(*args, **kwargs).arguments
        if given["export"]:
            return compile_(*args, **kwargs)
        purpose = (_innermost_backend(given["compiler_fn"]), self._region())
        if self._may_reuse():
            refresh_cells(given["code"], given["locals"], given["closure"])
            for entry in self._candidates(given["code"]):
                guards = entry.guard_manager
                if self._compiled_for.get(guards) == purpose and guards.check(given["locals"]):
                    self._compile_counts[given["compile_id"].frame_id] -= 1
                    return self._once(entry)
        result = compile_(*args, **kwargs)
        if result.guarded_code is not None:
            self._compiled_for[result.guarded_code.guard_manager] = purpose
            _results[:] = [pair for pair in _results if pair[1]() is not None]
            _results.append((weakref.ref(given["code"]), weakref.ref(result.guarded_code)))
        return result

    def cache_size(self, compute: Callable[..., Any], _self: None, args: Any, kwargs: Any) -> Any:
        size, (frame, *_) = compute(*args, **kwargs), args
        spent = sum(
            getattr(entry.guard_manager, "invalidation_reason", None) is _REASON
            for entry in self._entries(frame.f_code)
        )
        for total in ("num_cache_entries", "total_cache_entries_all_regions"):
            if hasattr(size, total):
                setattr(size, total, max(getattr(size, total) - spent, 0))
        return size

    def _may_reuse(self) -> bool:
        # With guard collectives, a miss on any rank makes every rank compile.
        return self._distributed._GUARD_PG is None and not single_threaded()

    def _candidates(self, code: CodeType) -> Iterator[Any]:
        results = on_the_way(code)
        yield from self._entries(code)
        yield from results

    def _once(self, entry: Any) -> Any:
        return self._wrap_guarded_code(
            self._guarded_code(entry.code, dead_guards(), entry.compile_id)
        )


def _plan(convert_frame: ModuleType) -> list[Edit]:
    look = _SecondLook(convert_frame)
    return [
        WrapFunction(convert_frame, "compute_cache_size", look.cache_size),
        WrapFunction(convert_frame, "_compile", look.compile),
    ]


_RELIED_ON = (
    "torch._dynamo.convert_frame:CatchErrorsWrapper.__call__",
    "torch._dynamo.guards:DeletedGuardManagerWrapper",
    "torch._dynamo.types:GuardedCode",
)
PATCH = Patch(
    "first_call", "torch._dynamo.convert_frame", _plan, emulates=True, depends_on=_RELIED_ON
)
