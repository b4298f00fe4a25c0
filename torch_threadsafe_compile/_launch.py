"""`run`: become the Python that the user would have started, with the switch on."""

import os
import sys

from ._environment import SWITCH


class CannotLaunch(Exception):
    """The program would run without the library."""


def run_python(arguments: list[str]) -> int:
    os.environ[SWITCH] = "1"
    os.execv(sys.executable, [sys.executable, *arguments])
