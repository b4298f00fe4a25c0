"""The choice that an autotuned kernel makes on its first call, in Triton and in Inductor.

Threads that make that call together each tune (every release). They disturb each other's timings,
can settle on different configs, and Inductor's first to finish drops what the others are still
running. Now one thread tunes a kernel, and the rest wait and use its choice.
"""

import traceback
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._mechanisms.edits import WrapFunction
from .._mechanisms.fair_lock import PlainLock
from .._mechanisms.wrappers import callers_of, own_function
from .._patch import Edit, Patch, require

_locks: "weakref.WeakKeyDictionary[object, PlainLock]" = weakref.WeakKeyDictionary()


def _lock_of(tuner: object) -> PlainLock:
    return _locks.get(tuner) or _locks.setdefault(tuner, PlainLock("tuning a kernel"))


class _MustTune(Exception):
    """Sends a call that missed the cache back to its start, so that tuned calls take no lock."""


def _run(run: Callable[..., Any], tuner: object, args: Any, kwargs: Any) -> Any:
    try:
        return run(*args, **kwargs)
    except _MustTune:
        pass
    with _lock_of(tuner):
        return run(*args, **kwargs)


def _plan_triton(autotuner: ModuleType) -> list[Edit]:
    tuner_class = require(autotuner, "Autotuner")
    run = own_function(autotuner, "Autotuner.run").__code__

    def prune_configs(prune: Callable[..., Any], tuner: object, args: Any, kwargs: Any) -> Any:
        caller = next(callers_of(tuner_class, "prune_configs"))
        is_in_our_run = caller.f_code is run and any(
            frame.f_code is _run.__code__ for frame, _ in traceback.walk_stack(caller)
        )
        if is_in_our_run and not _lock_of(tuner).is_mine():
            raise _MustTune
        return prune(*args, **kwargs)

    return [
        WrapFunction(tuner_class, "run", _run),
        WrapFunction(tuner_class, "prune_configs", prune_configs),
    ]


def _pick_launcher(pick: Callable[..., None], tuner: Any, args: Any, kwargs: Any) -> None:
    candidates = tuner.launchers
    with _lock_of(tuner):
        if tuner.launchers is candidates or len(tuner.launchers) > 1:
            pick(*args, **kwargs)


def _plan_inductor(heuristics: ModuleType) -> list[Edit]:
    tuner_class = require(heuristics, "CachingAutotuner")
    return [WrapFunction(tuner_class, "autotune_to_one_config", _pick_launcher)]


PATCHES = (
    Patch("triton_tuning", "triton.runtime.autotuner", _plan_triton),
    Patch("inductor_tuning", "torch._inductor.runtime.triton_heuristics", _plan_inductor),
)
