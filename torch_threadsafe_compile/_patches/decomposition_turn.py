"""What `ExportedProgram.run_decompositions` overrides while it runs (every release).

It switches backends off and replaces operators' kernels, and overlapping calls restore them out of
order. Each call now takes the global lock.
"""

from types import ModuleType

from .._mechanisms.edits import WrapFunction
from .._mechanisms.global_lock import GlobalLockGuard
from .._patch import Edit, Patch, require


def _plan(exported_program: ModuleType) -> list[Edit]:
    program = require(exported_program, "ExportedProgram")
    return [WrapFunction(program, "run_decompositions", GlobalLockGuard().around)]


PATCH = Patch("decomposition_turn", "torch.export.exported_program", _plan)
