"""Read JSON and CSV files as rows, each with its file and line. A malformed row is a `BadRow`."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from .._base.errors import InputError, one_line
from .counts import BadRow

MAX_ROW_CHARACTERS = 4_000_000
_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_COMPRESSIONS = (".gz", ".zst", ".bz2")
TOO_LONG = f"the row is longer than {MAX_ROW_CHARACTERS:,} characters"
NOT_TEXT = "a field holds half of a surrogate pair, which is not text"
_ENDINGS = f"{', '.join(_FORMATS)}, or one of those and {', '.join(_COMPRESSIONS)}"
_SEPARATORS = ",;\t|"
_BETWEEN_ROWS = re.compile(r"[\s,]+")
# Table exports write NaN for an empty cell.
_JSON = json.JSONDecoder(parse_constant=lambda _: None)

Rows = Iterator[tuple[str, object]]


def format_of(path: Path) -> str | None:
    name = path.name.lower()
    suffix = Path(Path(name).stem if name.endswith(_COMPRESSIONS) else name).suffix
    return suffix if suffix in _FORMATS else None


def read_text_file(path: Path) -> Rows:
    """Stream a file's rows. One with an unknown ending, such as a pipe, is read as JSON."""
    try:
        # Bytes that are not UTF-8 become lone surrogates, so that their row can be named.
        with io.TextIOWrapper(_open(path), "utf-8-sig", "surrogateescape") as file:
            if format_of(path) in (".csv", ".tsv"):
                yield from _csv_rows(path, file)
                return
            for place, row in _json_rows(path, file):
                if isinstance(row, BadRow) and not format_of(path):
                    row = BadRow(row.reason, f"a file is read as JSON unless it ends in {_ENDINGS}")
                yield place, row
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or one_line(error)}") from None


def parse_json(text: str) -> object:
    try:
        return _JSON.decode(text)
    except (ValueError, RecursionError) as error:
        return _bad_json(error)


def is_text(text: str) -> bool:
    """Tell whether a string is valid Unicode, with no lone surrogate."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def _open(path: Path) -> BinaryIO:
    if not path.name.lower().endswith(_COMPRESSIONS):
        return path.open("rb")
    import pyarrow

    return cast(BinaryIO, pyarrow.input_stream(path, pyarrow.Codec.detect(path.name.lower()).name))


def _flaw(text: str) -> BadRow | None:
    if len(text) > MAX_ROW_CHARACTERS:
        return BadRow(TOO_LONG)
    return (
        None if is_text(text) else BadRow("the text is not UTF-8", "save the file in that encoding")
    )


def _lines(file: TextIO) -> Iterator[tuple[int, str]]:
    """Yield numbered lines. An over-long line comes in several pieces with the same number."""
    number = 1
    while piece := file.readline(MAX_ROW_CHARACTERS + 1):
        yield number, piece
        number += piece.endswith("\n")


def _bad_json(error: Exception) -> BadRow:
    return BadRow("not valid JSON", getattr(error, "msg", "a number too long, or nesting too deep"))


def _json_rows(path: Path, file: TextIO) -> Rows:
    """Read JSON Lines, unless the first line opens a list or an indented object."""
    last = 0
    for number, line in _lines(file):
        if number == last or (line.isspace() and len(line) <= MAX_ROW_CHARACTERS):
            continue
        if not last and (re.match(r"\s*\[\s*([{\]]|$)", line) or line.strip() == "{"):
            yield from _json_values(path, file, line.lstrip(), number)
            return
        last = number
        yield f"{path}, line {number}", _flaw(line) or parse_json(line)


def _json_values(path: Path, file: TextIO, text: str, line: int) -> Rows:
    """Decode a list's items, or consecutive values, one by one from a buffer that holds a row.

    Streaming parsers such as ijson refuse NaN, and cannot name or skip a row with damaged text.
    """
    closing = "]" if text.startswith("[") else ""
    at, number, more = len(closing), 0, text
    while True:
        if more and len(text) - at < 1.1 * MAX_ROW_CHARACTERS:
            text, at = text[at:] + (more := file.read(MAX_ROW_CHARACTERS)), 0
        elif gap := _BETWEEN_ROWS.match(text, at):
            at, line = gap.end(), line + gap[0].count("\n")
        elif text[at : at + 1] in ("", closing):
            break
        else:
            try:
                value, end = _JSON.raw_decode(text, at)
            except (ValueError, RecursionError) as error:  # the next row's start is unknown
                end = getattr(error, "pos", at)
                if end - at > MAX_ROW_CHARACTERS or (more and "Unterminated" in str(error)):
                    raise InputError(f"{path}, line {line}: {TOO_LONG}") from None
                line += text.count("\n", at, end)
                raise InputError(f"{path}, line {line}: {_bad_json(error)}") from None
            number += 1
            yield f"{path}, line {line}, row {number}", _flaw(text[at:end]) or value
            at, line = end, line + text.count("\n", at, end)
    if (rest := (text[at:] + file.read(MAX_ROW_CHARACTERS)).strip()) != closing:
        cause = "text follows the list" if rest else "the file ends inside the list"
        raise InputError(f"{path}, line {line}: not valid JSON: {cause}")


def _csv_rows(path: Path, file: TextIO) -> Rows:
    """Read CSV or TSV, with the separator that is most frequent in the header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    separators = "\t" + _SEPARATORS if format_of(path) == ".tsv" else _SEPARATORS
    header: list[str] = []
    for number, line in (lines := _lines(file)):
        place = f"{path}, line {number}"
        if not header:
            if named := re.fullmatch(r"sep=(.)\n", line):  # as Excel may write
                separators = named[1]
            if named or not line.strip(_SEPARATORS + ' "\n'):
                continue
            bare = re.sub(r'"[^"]*"', "", line)
            separator = max(separators, key=bare.count)
            is_spaced = f"{separator} " in bare
        record = _record_lines(line, lines, place)
        reader = csv.reader(record, delimiter=separator, skipinitialspace=is_spaced, strict=True)
        try:
            flaw = _flaw("".join(cells := next(reader)))
        except BadRow as error:
            flaw = error
        except csv.Error as error:
            flaw = BadRow("not valid CSV", f"{error}; check the quotes")
            if reader.line_num > 1:  # an open quote may have swallowed other rows
                raise InputError(f"{place}: {flaw}") from None
        if not header:
            names = [] if flaw else [name for cell in cells if (name := cell.strip().lower())]
            if flaw or len(set(names)) < len(names):
                raise InputError(f"{place}: {flaw or 'two columns have the same name'}")
            header = cells
        elif flaw or any(map(str.strip, cells)):
            yield place, flaw or _named_cells(header, cells)


def _record_lines(first: str, rest: Iterator[tuple[int, str]], place: str) -> Iterator[str]:
    """Feed `csv` one record. An over-long one is skipped up to its closing quote, and refused."""
    size = quotes = 0
    for line in itertools.chain([first], (line for _, line in rest)):
        size, quotes = size + len(line), quotes + line.count('"')
        if size <= MAX_ROW_CHARACTERS:
            yield line
        elif quotes % 2 == 0 and line.endswith("\n"):
            break
    if size > MAX_ROW_CHARACTERS and quotes % 2:
        raise InputError(f"{place}: not valid CSV: a quote is never closed")
    if size > MAX_ROW_CHARACTERS:
        raise BadRow(TOO_LONG)


def _named_cells(header: list[str], cells: list[str]) -> object:
    if any(map(str.strip, cells[len(header) :] + header[len(cells) :])):
        detail = f"{len(cells)} for {len(header)} columns; quote text that holds the separator"
        return BadRow("the wrong number of cells", detail)
    return {name: cell for name, cell in zip(header, cells, strict=False) if name.strip()}
