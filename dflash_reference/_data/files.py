"""What the readers of all formats share: opening text files, and the limits on a row."""

import contextlib
import io
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from .._base.errors import InputError, one_line
from .counts import BadRow

MAX_ROW_CHARACTERS = 4_000_000
_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_COMPRESSIONS = (".gz", ".zst", ".bz2")
TOO_LONG = f"the row is longer than {MAX_ROW_CHARACTERS:,} characters"
NOT_TEXT = "a field holds half of a surrogate pair, which is not text"
ENDINGS = f"{', '.join(_FORMATS)}, or one of those and {', '.join(_COMPRESSIONS)}"
BOM = "\ufeff"
_OTHER_ENCODING = "give the file's own, such as --encoding cp1252 for Western European Windows"

Rows = Iterator[tuple[str, object]]  # each with its place, for messages
Lines = Iterator[tuple[int, str]]


@dataclass(frozen=True)
class ReadOptions:
    """What a reader needs besides the file. Names of columns are in lower case."""

    wanted: set[str]  # the columns that may be read
    main: set[str]  # those of which every row has one
    encoding: str | None
    warn: Callable[[str], None]

    def has_main_column(self, names: Iterable[str]) -> bool:
        return any(name.strip().lower() in self.main for name in names)


def format_of(path: Path) -> str | None:
    name = path.name.lower()
    suffix = Path(Path(name).stem if name.endswith(_COMPRESSIONS) else name).suffix
    return suffix if suffix in _FORMATS else None


def check_encoding(encoding: str | None) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding or "utf-8")
    except (LookupError, ValueError):
        raise InputError(f"--encoding {encoding} is unknown: {_OTHER_ENCODING}") from None


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    """Open a file as the Unicode that its first bytes show, or else as `encoding` or UTF-8.

    Code pages are never guessed, as most bytes are valid in all of them. Bytes that do not decode
    become lone surrogates, so that `flaw_in` can name their row.
    """
    try:
        with _open_bytes(path) as stream:
            shown = json.detect_encoding(stream.peek(4)[:4])
            chosen = encoding if encoding and shown == "utf-8" else shown
            yield io.TextIOWrapper(stream, chosen, "surrogateescape")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or one_line(error)}") from None
    except UnicodeError as error:
        raise InputError(f"cannot read {path}: {one_line(error)}; check --encoding") from None


def is_text(text: str) -> bool:
    """Tell whether a string is valid Unicode, with no lone surrogate."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def flaw_in(text: str) -> BadRow | None:
    """Return the error for a row's text that is too long, or was not decoded."""
    if len(text) > MAX_ROW_CHARACTERS:
        return BadRow(TOO_LONG)
    if not is_text(text):
        return BadRow("the text is not UTF-8, or what --encoding names", _OTHER_ENCODING)
    return None


def numbered_lines(file: TextIO) -> Lines:
    """Yield numbered lines. An over-long line comes in several pieces with the same number."""
    number = 1
    while piece := file.readline(MAX_ROW_CHARACTERS + 1):
        yield number, piece
        number += piece.endswith("\n")


def _open_bytes(path: Path) -> io.BufferedReader:
    if not path.name.lower().endswith(_COMPRESSIONS):
        return path.open("rb")
    import pyarrow

    stream: Any = pyarrow.input_stream(path, pyarrow.Codec.detect(path.name.lower()).name)
    return io.BufferedReader(stream)
