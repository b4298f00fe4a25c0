import io
import logging
import sys

from torch import nn

import torch_threadsafe_compile as library
from tests.harness import in_fresh_process
from torch_threadsafe_compile._patches import PATCHES


def library_log():
    log = io.StringIO()
    logging.getLogger("torch_threadsafe_compile").addHandler(logging.StreamHandler(log))
    return log


def states():
    return {patch["state"] for patch in library.status().values()}


def snapshot():
    """Everything that a patch could have touched, by identity."""
    names = {patch.module for patch in PATCHES} | {"torch.utils._config_module", "torch._C"}
    names |= {"_frozen_importlib", "builtins", "math", "random", "threading"}
    modules = [sys.modules[name] for name in names if name in sys.modules]
    classes = [item for module in modules for item in vars(module).values() if type(item) is type]
    classes = [cls for cls in classes if not cls.__module__.startswith(library.__name__)]
    return {
        (owner, name): (id(type(owner)), id(value), id(getattr(value, "__code__", None)))
        for owner in [*modules, *classes, nn.Module]
        for name, value in vars(owner).items()
        if callable(value) or "lock" in name or "thread" in name
        if not name.startswith("_threadsafe_")  # swapped code that is under way still needs them
    }


def fresh(test):
    """Run a test's body in a process of its own, since it changes torch for the whole process."""
    body_name = test.__qualname__ = f"_body_of_{test.__name__}"
    test.__globals__[body_name] = test

    def in_own_process():
        in_fresh_process(test)

    return in_own_process
