"""What saving and loading an exported program keeps in globals (every release).

Overlapping saves raise "Refusing to stomp on existing FakeTensor reducer", and overlapping loads
"_CURRENT_DESERIALIZER is already set". Each kind now has a lock, and neither waits for a compile.
"""

from types import ModuleType

from .._mechanisms.edits import WrapFunction
from .._mechanisms.fair_lock import PlainLock
from .._patch import Edit, Patch, require


def _plan(serialize: ModuleType) -> list[Edit]:
    saving, loading = PlainLock("saving a program"), PlainLock("loading a program")
    return [
        WrapFunction(serialize, "serialize_torch_artifact", saving.around),
        WrapFunction(require(serialize, "GraphModuleDeserializer"), "deserialize", loading.around),
    ]


PATCH = Patch("export_files", "torch._export.serde.serialize", _plan)
