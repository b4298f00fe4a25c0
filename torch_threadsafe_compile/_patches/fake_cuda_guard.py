"""The stand-in CUDA device guard of a CUDA build on a machine without a GPU (2.10 and 2.11).

The first `FakeTensorMode` installs it for the whole process, but keeps it in its own thread's
storage. Once that thread has ended, the next compile or backward pass is a segmentation fault.
"""

import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._mechanisms.edits import WrapFunction
from .._mechanisms.threads import helpers
from .._patch import Edit, NotNeeded, Patch

_lock, _installed = threading.Lock(), threading.Event()


def _install_for_good(install: Callable[[], None], _self: None, _args: Any, _kwargs: Any) -> None:
    def install_and_stay() -> None:
        try:
            install()
        finally:
            _installed.set()
        threading.Event().wait()

    with _lock:
        if _installed.is_set():
            return
        if threading.current_thread() is threading.main_thread():
            install()
            _installed.set()
        else:
            keeper = threading.Thread(target=install_and_stay, name="fake-cuda-guard", daemon=True)
            helpers.add(keeper)
            keeper.start()
            _installed.wait()


def _plan(torch: ModuleType) -> list[Edit]:
    if "_ensureCUDADeviceGuardSet" not in vars(torch._C):
        raise NotNeeded("this torch has no stand-in")
    # The fix (pytorch#178950) left no mark. Configs in context variables (#173568) depend on it.
    if "ContextVar" in vars(sys.modules["torch.utils._config_module"]):
        raise NotNeeded("this torch's stand-in outlives its thread")
    if torch.version.cuda is None:
        raise NotNeeded("this is not a CUDA build")
    return [WrapFunction(torch._C, "_ensureCUDADeviceGuardSet", _install_for_good)]


PATCH = Patch("fake_cuda_guard", "torch", _plan)
