"""The flags that say a dispatch mode is active, set by every trace and compile (every release).

The modes themselves are per thread. Other threads read the flags as true, and two threads that
leave their modes out of order leave the flags stuck.
"""

from types import ModuleType

from .._mechanisms.per_thread import per_thread_globals
from .._patch import Edit, Patch

_FLAGS = (
    "_is_in_torch_dispatch_mode",
    "_is_in_non_infra_torch_dispatch_mode",
    "_is_in_any_mode_without_ignore_compile_internals",
)


def _plan(python_dispatch: ModuleType) -> list[Edit]:
    return per_thread_globals(python_dispatch, dict.fromkeys(_FLAGS, False))


PATCH = Patch("dispatch_mode_flags", "torch.utils._python_dispatch", _plan)
