"""The contract that every patch follows.

A patch names one module and plans its edits once that module is imported. Planning only looks:
it raises `NotNeeded` or `Unsupported`, or returns edits. If one fails, the others are undone.
Nothing here or in a patch may import torch, since patches are planned inside import hooks.

- Detect features by names, bytecode or headers, never by the version.
- Another package may have wrapped a function, so get its code or signature from `own_function`, and
  its caller from `callers_of`.
- Pass any function that compiled code can reach to `hide_from_dynamo`.
- Open the patch's file with the shared state, the symptom and the releases.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol


class NotNeeded(Exception):
    """This release has the fix already."""


class Unsupported(Exception):
    """This release lacks a structure that the patch depends on."""


class Edit(Protocol):
    """One reversible change. Neither method may import or wait for a compile."""

    def apply(self) -> None: ...

    def undo(self) -> None: ...


@dataclass(frozen=True)
class Patch:
    name: str
    module: str
    plan: Callable[[ModuleType], Sequence[Edit]]
    # It stands in for some of torch's internals. Like a patch that swaps code, it is then invasive,
    # and needs torch's code to be as in a tested release, or else to pass a check.
    emulates: bool = False
    # As `module:qualname`, the code that it relies on besides the functions that it edits.
    depends_on: tuple[str, ...] = ()
    fallback: Callable[[ModuleType], Sequence[Edit]] | None = None  # a plan that is not invasive
    # Patches without which this one would do harm. Each comes earlier in the table. This one waits
    # for them, and is left out if one of them is.
    needs: tuple[str, ...] = ()


def header(path: str) -> str:
    """Return a C++ header that came with this torch, or "" if there is none.

    For faults and fixes in C++, which neither a name in Python nor a harmless probe shows.
    """
    try:
        return Path(sys.modules["torch"].__path__[0], "include", path).read_text("utf-8")
    except OSError:
        return ""


def require_gpu_build() -> None:
    if "_cuda_synchronize" not in vars(sys.modules["torch"]._C):
        raise NotNeeded("this is not a CUDA build")


def require(owner: object, name: str) -> Any:
    """Return the attribute that `owner` itself defines, or give up on the patch."""
    try:
        return vars(owner)[name]
    except KeyError:
        raise Unsupported(f"{getattr(owner, '__name__', owner)} has no {name}") from None
