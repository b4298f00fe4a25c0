"""`run`: become the Python that the user would have started, with the switch on.

Nothing of ours is then between Python and the program, and its workers inherit the switch.
"""

import os
import shutil
import signal
import subprocess
import sys

from . import _REGISTRY
from ._environment import SWITCH

# Whether one of the two start-up hooks has run or will, found without the cost of importing torch.
_HAS_HOOK = """
import os, sys
if "torch_threadsafe_compile.auto" not in sys.modules:
    from importlib.metadata import entry_points
    sys.exit(
        os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1"
        or not entry_points(group="torch.backends", name="torch_threadsafe_compile")
    )
"""


class CannotLaunch(Exception):
    """The program would run without the library."""


def run_python(arguments: list[str]) -> int:
    """Replace this process. Only Windows, which cannot, returns the program's exit code."""
    try:
        _REGISTRY.checked_options()
    except ValueError as error:
        raise CannotLaunch(error) from None
    if not os.path.exists(program := arguments[0]) and shutil.which(program):
        raise CannotLaunch(f"{program} is a command, not a script. Use: {SWITCH}=1 {program} ...")
    os.environ[SWITCH] = "1"
    python = [sys.executable, *_own_options()]
    if subprocess.run([*python, "-P", "-c", _HAS_HOOK], input=b"", capture_output=True).returncode:
        raise CannotLaunch(
            f"{SWITCH} has no effect in this Python. Install torch-threadsafe-compile with pip "
            "(with --target, leave TORCH_DEVICE_BACKEND_AUTOLOAD unset), or begin the program "
            "with `import torch_threadsafe_compile.auto`."
        )
    if os.name == "posix":
        os.execv(sys.executable, [*python, *arguments])
    signal.signal(signal.SIGINT, lambda *_: None)  # the program gets it too, and decides
    return subprocess.call([*python, *arguments])


def _own_options() -> list[str]:
    """What came before our `-m`, such as `-u`. It may be spelled `-um NAME` or `-umNAME`."""
    *options, last = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    if not last.startswith("-") and options:
        last = options.pop()
    joined = last.partition("m")[0]
    return [*options, joined] if joined.startswith("-") and joined != "-" else options
