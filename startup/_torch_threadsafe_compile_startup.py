"""Make `TORCH_THREADSAFE_COMPILE=1` mean `import torch_threadsafe_compile.auto`.

Two hooks call this, since either alone would miss some processes in silence. Python reads no .pth
file from `pip install --target`, and `TORCH_DEVICE_BACKEND_AUTOLOAD=0` turns torch's entry points
off. It lies outside the package so that, without the variable, nothing of the package is imported.

PYTEST_DONT_REWRITE, or pytest warns whenever this is imported before its plugins are.
"""

import functools
import importlib.util
import os
import sys


def with_torch() -> None:
    """The entry point, called near the end of `import torch`, which a wrong value makes fail."""
    if os.environ.get("TORCH_THREADSAFE_COMPILE", "") not in ("", "0"):
        from torch_threadsafe_compile._environment import SWITCH, is_on

        if is_on(SWITCH):
            importlib.import_module("torch_threadsafe_compile.auto")


def with_python() -> None:
    """Called by the .pth file. A wrong value must not stop programs that never use torch."""
    # After `pip install --user`, wrapt may lie in a folder that is not on the path yet.
    if all(map(importlib.util.find_spec, ("torch_threadsafe_compile", "wrapt"))):
        try:
            with_torch()
        except ValueError as error:
            _say_once(f"torch_threadsafe_compile: `import torch` will fail. {error}")


@functools.cache  # a venv's .pth files run twice
def _say_once(message: str) -> None:
    print(message, file=sys.stderr)
