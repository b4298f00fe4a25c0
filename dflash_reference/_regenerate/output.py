"""The file that `train` reads. It appears whole, and replaces nothing but an earlier output."""

import hashlib
import os
from pathlib import Path
from typing import Any

from .._base.errors import InputError, writing
from .._base.files import atomic_file
from .._data.rows import THINKING_MODE
from .._data.sources import Source
from .journal import Journal, as_line
from .rewrite import Rewrite


def output_row(row: Rewrite, thinking: bool | None) -> dict[str, Any]:
    """Return a finished row as the output has it."""
    conversation = row.conversation
    fields: dict[str, Any] = {"text": conversation.text}
    if conversation.text is None:
        fields = {"messages": conversation.messages, "tools": conversation.tools or None}
        fields[THINKING_MODE] = thinking
    fields = {"row": row.row, **fields, "category": conversation.category}
    return {key: value for key, value in fields.items() if value is not None}


class Output:
    def __init__(self, out: str | Path, source: Source) -> None:
        self.path = Path(os.path.expanduser(out))
        if self.path.suffix.lower() != ".jsonl":
            raise InputError(f"--out must name a file that ends in .jsonl, not {str(out)!r}")
        self.progress = self.path.with_name(f"{self.path.name}.progress")
        # A folder or a glob that did not hold the output in the first run may hold it now.
        if source.reads(self.path) and not (
            os.path.isdir(self.progress) and source.hold_out(Source(self.path))
        ):
            raise InputError(f"--out {self.path} is part of --data: keep the two apart")

    def check_replaceable(self, journal: Journal) -> None:
        if not os.path.lexists(self.path):
            return
        if journal.outputs and self.path.is_file() and not self.path.is_symlink():
            with writing(str(self.path)), self.path.open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() in journal.outputs:
                    return
        what = "has changed since it was written" if journal.outputs else "already exists"
        raise InputError(f"{self.path} {what}: move it away, or choose another --out")

    def write(self, journal: Journal, last_row: int) -> None:
        """Write the journal's rows in the data's order."""
        digest = hashlib.sha256()
        with writing(str(self.path)), atomic_file(self.path, self.progress) as file:
            for entry in filter(None, map(journal.find, range(1, last_row + 1))):
                digest.update(line := as_line(entry.output))
                file.write(line)
            file.flush()
            self.check_replaceable(journal)  # again, as days may have passed
            journal.add_output(digest.hexdigest())
