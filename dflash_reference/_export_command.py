"""The `export` command: its flags, and what can be checked before the slow import of torch."""

import argparse
import os
from pathlib import Path
from typing import Literal, get_args

from ._config import check_setting
from ._errors import InputError
from ._flags import add_drafter_flags, add_setting_flags

Format = Literal["dflash", "speculators", "transformers"]


def export(
    drafter: str | Path,
    out: str | Path,
    *,
    format: Format = "dflash",
    target: str | Path | None = None,
    trust_remote_code: bool = False,
) -> Path:
    """Write a drafter and its model card to the new folder `out`, and return that.

    `target` replaces the one that the drafter remembers; its weights are not read. A drafter that
    `format` cannot express raises `InputError`.
    """
    check_setting("format", format, choices=get_args(Format))
    for name, value in {"drafter": drafter, "out": out, "target": target}.items():
        check_setting(name, value)
    folder = Path(os.path.expanduser(out))
    if os.path.lexists(folder):
        raise InputError(f"{folder} already exists: choose another --out")
    parent = next(each for each in folder.absolute().parents if os.path.lexists(each))
    if not (os.path.isdir(parent) and os.access(parent, os.W_OK | os.X_OK)):
        raise InputError(f"cannot write to --out {folder}: {parent} is not a writable folder")

    from ._export.saving import convert

    convert(drafter, folder, format, target, trust_remote_code)
    return folder


def add_flags(parser: argparse.ArgumentParser) -> None:
    """One for each argument of `export`, under the same name."""
    add = parser.add_argument
    add_drafter_flags(add)
    add("--out", required=True, help="a folder that does not exist yet")
    add(
        "--format",
        choices=get_args(Format),
        default="dflash",
        help="default: %(default)s, which vLLM, SGLang and z-lab's package read",
    )
    add_setting_flags(parser, ["trust_remote_code"])
