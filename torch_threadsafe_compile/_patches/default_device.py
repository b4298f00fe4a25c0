"""The record of the default device, on which all compiled code guards (every release).

The device itself belongs to one thread. But beside `with torch.device("meta")`, which every
`from_pretrained` enters, other threads' warm functions compile again.
"""

from types import ModuleType

from .._mechanisms.per_thread import per_thread_globals
from .._patch import Edit, Patch


def _plan(device: ModuleType) -> list[Edit]:
    return per_thread_globals(device, {"CURRENT_DEVICE": None})


PATCH = Patch("default_device", "torch.utils._device", _plan)
