"""Keep one thread's tracing and compiling from disturbing PyTorch in other threads.

Call `enable()` once, before the threads start. Neither that nor this import imports torch.

PYTEST_DONT_REWRITE, or pytest warns whenever this is imported before its plugins are.
"""

import contextlib
from collections.abc import Iterable, Iterator

from ._mechanisms.counters import Stats
from ._mechanisms.counters import snapshot as _snapshot
from ._mechanisms.global_lock import GLOBAL_LOCK as _GLOBAL_LOCK
from ._patches import PATCHES as _PATCHES
from ._registry import PatchStatus, UnsupportedPatchError, UnsupportedPatchWarning
from ._registry import Registry as _Registry
from ._users import caller as _caller

__all__ = [
    "PatchStatus",
    "Stats",
    "UnsupportedPatchError",
    "UnsupportedPatchWarning",
    "disable",
    "enable",
    "enabled",
    "stats",
    "status",
]

_REGISTRY = _Registry(_PATCHES)
_GLOBAL_LOCK.on_idle = _REGISTRY.reconcile


def enable(*, strict: bool = False, skip: Iterable[str] = (), allow_untested: bool = False) -> None:
    """Patch torch for the whole process, until a matching `disable()`.

    Each patch lands now, or when its module is imported. One that cannot apply warns once. With
    `strict` it raises `UnsupportedPatchError` instead: from this call, which then does not count,
    or from the later import.

    `skip` names patches to leave out. `allow_untested` applies patches without their check to a
    torch whose code we have not tested. Both hold for everyone while this call is in force.
    `TORCH_THREADSAFE_COMPILE_SKIP=name,name` and `TORCH_THREADSAFE_COMPILE_ALLOW_UNTESTED=1` in
    the environment add to them. On is 1, true, yes or on; off is empty, 0, false, no or off. Any
    other value is an error, from this call or from `import torch`.

    A patch that is applied already stays despite `skip` while other threads run, with a warning.
    A trace that is already running ends cleanly, but is not isolated. Some patches need torch's
    .py files or C++ headers.
    """
    _REGISTRY.add_user(_REGISTRY.checked_options(strict, skip, allow_untested), _caller())


def disable() -> None:
    """Take back the calling package's latest `enable()`, or the latest if it has never made one.

    Calls from the same module and thread go first. The last removes our patches and nobody else's,
    once no trace or compile runs.
    """
    _REGISTRY.take_back(_caller())


@contextlib.contextmanager
def enabled(
    *, strict: bool = False, skip: Iterable[str] = (), allow_untested: bool = False
) -> Iterator[None]:
    """`enable()` for a `with` block, or for each call of a plain function under `@enabled()`.

    It nests, and any thread may enter it. The effect is process-wide while anyone is inside.
    """
    user = _REGISTRY.add_user(_REGISTRY.checked_options(strict, skip, allow_untested), None)
    try:
        yield
    finally:
        _REGISTRY.remove_user(user)


def status() -> dict[str, PatchStatus]:
    """Return each patch's state and the reason for it, by name, as plain dicts.

    A patch that needs another is left out with it, and takes its state. Nothing remains of one that
    is `unsupported`. Each of those gives a warning, and the `untested` ones share one.
    """
    return _REGISTRY.status()


def stats() -> Stats:
    """Return this process's waits for locks, restarted compiles and collisions, as plain data.

    `Stats` has the fields. Waits that are under way count too. Past 1,000 rows of a kind, new names
    are counted as "(others)". The logger gives waits of a second or more at INFO, and restarts at
    DEBUG. A wait of 30 s logs the holder's stack: at INFO beside a trace or compile that makes
    progress and is under 5 minutes old, and otherwise as a warning.

    In a profile, a wait is named "torch_threadsafe_compile: waiting for the lock for ...". Other
    threads' waits show only with
    `experimental_config=torch.profiler._ExperimentalConfig(profile_all_threads=True)`.
    """
    return _snapshot()
