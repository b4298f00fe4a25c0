"""The one loop that compiles a frame again if another thread changed something under the compile.

Patches say what to look for by adding to `watchers`. The `restarts` patch installs the loop.
A backend that itself changes a traced value counts as another thread, if any other exists.
"""

import contextlib
import inspect
import re
import sys
import time
import weakref
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
from types import CodeType, ModuleType
from typing import Any

from .._patch import Unsupported, require
from .counters import count_restart, log
from .edits import Actions
from .threads import SoleThread, single_threaded
from .wrappers import own_function

# Called as an attempt starts. What it returns is called once, however the attempt ends, and says
# what changed under the attempt, or None.
Watcher = Callable[[], Callable[[], str | None]]
watchers: list[Watcher] = []

ATTEMPTS = 4
_LONGEST_PAUSE = 63  # times the duration of the attempts that were in vain
# torch wraps these errors in its own, which quote them.
_SIGN_OF_A_CHANGE = re.compile(
    r"(dictionary|Set) changed size during iteration|dictionary keys changed during iteration"
    r"|(OrderedDict|deque) (mutated|changed size) during iteration"
    r"|Guard failed on the same frame it was created|Guard check failed: |SpeculationLog diverged"
)
_MISSING_KEY = re.compile(r"^KeyError: .*", re.MULTILINE)


def watching(watcher: Watcher) -> Actions:
    """The edit that adds a watcher."""
    return Actions(lambda: watchers.append(watcher), lambda: watchers.remove(watcher))


class Suspicions:
    """Tells from the errors of successive attempts whether another thread may have caused them."""

    def __init__(self) -> None:
        self._sole_thread, self._missing_key = SoleThread(), ""

    def about(self, error: Exception) -> str | None:
        if self._sole_thread.is_still_alone():
            return None
        text = f"{type(error).__name__}: {error}"
        if sign := _SIGN_OF_A_CHANGE.search(text):
            return sign[0]
        # Either the key was removed while torch went through the keys, or the error will repeat.
        key = _MISSING_KEY.search(text.replace("InternalTorchDynamoError: ", ""))
        if key and not self._missing_key:
            self._missing_key = key[0]
            return key[0]
        return None


def refresh_cells(code: CodeType, locals_: dict[str, object], closure: Any) -> None:
    """Dynamo copied the closure's values as the call began, but compiled code reads the cells."""
    for name, cell in zip(code.co_freevars, closure or (), strict=False):
        with contextlib.suppress(ValueError):  # it is empty
            locals_[name] = cell.cell_contents


def again_if_disturbed(function: Callable[..., Any], _self: object, args: Any, kwargs: Any) -> Any:
    """A wrapt wrapper for work that can be repeated, and has no eager form to fall back on."""
    suspicions = Suspicions()
    for _ in range(ATTEMPTS - 1):
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if not (change := suspicions.about(error)):
                raise
        count_restart(getattr(function, "__name__", str(function)), change)
    return function(*args, **kwargs)


@dataclass
class _Pause:
    """While it lasts, a frame whose attempts all failed runs eagerly with no new attempt."""

    factor: int = 0
    until: float = 0.0


class Restarts:
    """Wraps Dynamo's `_compile`. Dynamo's lock guards all of this."""

    def __init__(self, convert_frame: ModuleType) -> None:
        self._convert_frame = convert_frame
        self._signature = inspect.signature(own_function(convert_frame, "_compile"))
        if {"code", "compiler_fn", "export", "compile_id"} - self._signature.parameters.keys():
            raise Unsupported("_compile has other parameters")
        self._settings_now = require(convert_frame, "GlobalStateGuard")
        self._compile_counts = require(convert_frame, "FRAME_COMPILE_COUNTER")
        # By the backend's id too, since many models share the code of one wrapper.
        self._pauses: MutableMapping[CodeType, dict[int, _Pause]] = weakref.WeakKeyDictionary()

    def compile(self, compile_: Callable[..., Any], _self: None, args: Any, kwargs: Any) -> Any:
        given = self._signature.bind(*args, **kwargs).arguments
        if given["export"]:  # its backend takes one graph only
            return compile_(*args, **kwargs)
        code, backend = given["code"], id(given["compiler_fn"])
        began, suspicions, pauses = time.monotonic(), Suspicions(), self._pauses.get(code, {})
        if backend in pauses and began < pauses[backend].until and not single_threaded():
            return self._run_eagerly(given["compile_id"])
        for _ in range(ATTEMPTS):
            result, change = _attempt(lambda: compile_(*args, **kwargs), suspicions)
            if change is None:
                pauses.pop(backend, None)
                return result
            count_restart(_describe(code), change)
            vars(self._convert_frame)["initial_global_state"] = self._settings_now()
        self._give_up(code, backend, change, time.monotonic() - began)
        return self._run_eagerly(given["compile_id"])

    def _give_up(self, code: CodeType, backend: int, change: str | None, wasted: float) -> None:
        if code not in self._pauses:
            log.warning(
                "%s runs eagerly for now, because something changed under each of %d attempts to "
                "compile it. The last time: %s. Later calls try again, ever less often. If another "
                "thread keeps changing a value, pass it as an argument or keep it in a tensor.",
                _describe(code),
                ATTEMPTS,
                change,
            )
        pause = self._pauses.setdefault(code, {}).setdefault(backend, _Pause())
        pause.until = time.monotonic() + pause.factor * wasted
        pause.factor = min(2 * pause.factor + 1, _LONGEST_PAUSE)

    def _run_eagerly(self, compile_id: Any) -> Any:
        """The answer to Dynamo's C code that runs this one call as it is, and caches nothing."""
        self._compile_counts[compile_id.frame_id] -= 1
        eval_frame = sys.modules["torch._dynamo.eval_frame"]
        # A `fullgraph=True` call raises unless it counts a frame. Only a count that is off is set.
        set_count = getattr(eval_frame, "set_fullgraph_compiled_frame_count", None)
        if set_count and (count := set_count(-1)) >= 0:
            set_count(count + 1)
        types = sys.modules["torch._dynamo.types"]
        strategy = types.FrameExecStrategy(types.FrameAction.SKIP, types.FrameAction.SKIP)
        return types.ConvertFrameReturn(frame_exec_strategy=strategy, apply_to_code=False)


def _attempt(compile_: Callable[[], Any], suspicions: Suspicions) -> tuple[Any, str | None]:
    """Return the result, or what changed. Raise an error that no change accounts for."""
    reports = [watch() for watch in watchers]

    def changes() -> str | None:
        return "; ".join(filter(None, [report() for report in reports])) or None

    try:
        result = compile_()
    except BaseException as error:
        change = changes()
        if isinstance(error, Exception) and (change := change or suspicions.about(error)):
            return None, change
        raise
    change = changes()
    return None if change else result, change


def _describe(code: CodeType) -> str:
    return f"{code.co_qualname} ({code.co_filename}:{code.co_firstlineno})"
