"""Tell by its source whether the torch code that a patch depends on is that of a tested release.

A fingerprint is a hash of a function's text, so it holds for every Python and any version string.
`tools/fingerprints.py` records them.
"""

import functools
import hashlib
import json
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import FunctionType
from typing import NamedTuple

from ._mechanisms.code_swap import SwapCode
from ._mechanisms.edits import Layer
from ._patch import Edit, Patch

RECORD = Path(__file__).with_name("fingerprints.json")
ABSENT = "absent"
# The header, and each later line that is blank, a comment, indented further or ends the header.
_DEFINITION = r"^( *)(?:def|class) {}\b.*\n(?:(?:\1[ )\]].*| *#.*)?\n)*"


@functools.cache
def recorded() -> dict[str, dict[str, list[str]]]:
    """The releases that have each fingerprint, by `module:qualname`."""
    return dict(json.loads(RECORD.read_text())) if RECORD.is_file() else {}  # as in a frozen app


class Dependencies(NamedTuple):
    functions: set[str]  # of torch's that a patch changes, wraps or names
    is_invasive: bool


def dependencies(patch: Patch, edits: Sequence[Edit]) -> Dependencies:
    functions: list[FunctionType] = []
    for edit in edits:
        if isinstance(edit, SwapCode):
            functions.append(edit.function)
        elif isinstance(edit, Layer):
            functions += edit.wrapped_functions()
    names = {f"{it.__globals__.get('__name__')}:{it.__code__.co_qualname}" for it in functions}
    names = {name.partition(".<locals>")[0] for name in names}  # which closures exist varies
    return Dependencies(
        {name for name in names if re.match("torch[.:]", name)} | set(patch.depends_on),
        patch.emulates or any(isinstance(edit, SwapCode) for edit in edits),
    )


def match_a_release(names: Iterable[str]) -> bool:
    releases = [set(recorded().get(name, {}).get(fingerprint(name), ())) for name in names]
    return not releases or bool(set.intersection(*releases))


@functools.cache
def fingerprint(name: str) -> str:
    code = re.sub(r"^ *(#.*)?\n|  # .*", "", source_of(name), flags=re.M)
    return hashlib.sha256(code.encode()).hexdigest()[:10] if code else ABSENT


def source_of(name: str) -> str:
    """Without its long strings. To parse the files instead would add seconds to start-up."""
    module, _, qualname = name.partition(":")
    text = _without_long_strings(path_of(module))
    for part in qualname.split("."):
        text = "".join(found[0] for found in re.finditer(_DEFINITION.format(part), text, re.M))
    return text


def path_of(module: str) -> Path:
    path = torch_folder().parent.joinpath(*module.split("."))
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


@functools.lru_cache(maxsize=4)
def _without_long_strings(path: Path) -> str:
    return "".join(path.read_text("utf-8").split('"""')[::2]) if path.is_file() else ""


def torch_folder() -> Path:
    return Path(sys.modules["torch"].__path__[0])
