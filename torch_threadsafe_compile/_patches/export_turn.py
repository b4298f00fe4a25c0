"""What an export overrides while it runs: builtins, backend switches and more (every release).

Overlapping exports fail ("_EXPORT_MODULE_HIERARCHY must not be None") and leave `max` replaced and
cuDNN off for good. Each export now takes the global lock.
"""

from types import ModuleType

from .._mechanisms.edits import WrapFunction
from .._mechanisms.global_lock import GlobalLockGuard
from .._patch import Edit, Patch


def _plan(trace: ModuleType) -> list[Edit]:
    return [
        WrapFunction(trace, name, GlobalLockGuard().around)
        for name in ("_export", "_export_for_training")
    ]


PATCH = Patch("export_turn", "torch.export._trace", _plan)
