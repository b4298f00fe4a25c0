"""The record of the default device, on which all compiled code guards (every release).

The device itself belongs to the thread that calls `set_default_device`, as loading scripts do. But
other threads' warm functions fail that guard, and compile again.
"""

from types import ModuleType

from .._mechanisms.per_thread import per_thread_globals
from .._patch import Edit, Patch


def _plan(device: ModuleType) -> list[Edit]:
    return per_thread_globals(device, {"CURRENT_DEVICE": None})


PATCH = Patch("default_device", "torch.utils._device", _plan)
