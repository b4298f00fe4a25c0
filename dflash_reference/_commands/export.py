"""`export`: write a drafter in another reader's format."""

import os
from dataclasses import KW_ONLY, MISSING, dataclass
from pathlib import Path
from typing import Any

from .._base.errors import InputError
from .._formats import FORMATS
from .._formats.history import read_evaluation
from .._settings.decoding import DrafterSettings
from .._settings.fields import setting
from .flags import command, flags_of, takes


@dataclass(frozen=True)
class ExportConfig(DrafterSettings):
    out: str | Path = setting(MISSING, "a folder that does not exist yet")
    _: KW_ONLY
    format: str = setting(
        "dflash",
        "; ".join(f"{name}: for {each.readers}" for name, each in FORMATS.items()),
        choices=tuple(FORMATS),
    )
    evaluation: str | Path | None = setting(
        None,
        "what eval --json printed for this drafter, for the model card",
        metavar="FILE",
        shown="the figure from validation",
    )


@takes(ExportConfig)
def export(config: ExportConfig) -> Path:
    """Write a drafter and its model card to the new folder `out`, and return that.

    `target` replaces the one that the drafter remembers; its weights are not read. A drafter that
    `format` cannot express raises `InputError`.
    """
    folder = Path(os.path.expanduser(config.out))
    if os.path.lexists(folder):
        raise InputError(f"{folder} already exists: choose another --out")
    parent = next(each for each in folder.absolute().parents if os.path.lexists(each))
    if not (os.path.isdir(parent) and os.access(parent, os.W_OK | os.X_OK)):
        raise InputError(f"cannot write to --out {folder}: {parent} is not a writable folder")
    scores = read_evaluation(config.evaluation, config.drafter) if config.evaluation else ()

    from .._formats.saving import convert

    convert(config, folder, FORMATS[config.format], scores)
    return folder


@command("export", "write a drafter in another reader's format", flags_of(ExportConfig))
def main(**flags: Any) -> None:
    print(f"The drafter is in {export(**flags)}. Its README.md says how to serve it.")
