"""A text file's rows as plain values, each with its place. A malformed one is a `BadRow`."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Self, TextIO

from .._base.errors import InputError, one_line
from .counts import BadRow

MAX_ROW_CHARACTERS = 4_000_000
_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_COMPRESSIONS = (".gz", ".zst", ".bz2")
TOO_LONG = f"the row is longer than {MAX_ROW_CHARACTERS:,} characters"
NOT_TEXT = "a field holds half of a surrogate pair, which is not text"
_NOT_UTF_8 = "the text is not UTF-8"
_ENDINGS = f"{', '.join(_FORMATS)}, or one of those and {', '.join(_COMPRESSIONS)}"
_SEPARATORS = ",;\t|"
_BLANK = re.compile(r"\s*")
# Table exports write NaN for an empty cell.
_JSON = json.JSONDecoder(parse_constant=lambda _: None)

Rows = Iterator[tuple[str, object]]


def format_of(path: Path) -> str | None:
    name = path.name.lower()
    suffix = Path(Path(name).stem if name.endswith(_COMPRESSIONS) else name).suffix
    return suffix if suffix in _FORMATS else None


def read_text_file(path: Path) -> Rows:
    """A file with an unknown ending, such as a pipe, is taken for JSON."""
    try:
        with _open_text(path) as file:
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
    """Bytes that are not UTF-8 are read as lone surrogates, so that their row can be named."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def _open_text(path: Path) -> TextIO:
    if path.name.lower().endswith(_COMPRESSIONS):
        import pyarrow

        codec = pyarrow.Codec.detect(path.name.lower()).name
        stream = pyarrow.input_stream(path, compression=codec)
        return io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")
    return path.open(encoding="utf-8-sig", errors="surrogateescape")


def _flaw(text: str) -> BadRow | None:
    if len(text) > MAX_ROW_CHARACTERS:
        return BadRow(TOO_LONG)
    return None if is_text(text) else BadRow(_NOT_UTF_8, "save the file in that encoding")


def _lines(file: TextIO) -> Iterator[str]:
    """Of a line that is too long, only the start."""
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        yield line
        while line and not line.endswith("\n"):
            line = file.readline(MAX_ROW_CHARACTERS)


def _bad_json(error: Exception) -> BadRow:
    return BadRow("not valid JSON", getattr(error, "msg", "a number too long, or nesting too deep"))


def _json_rows(path: Path, file: TextIO) -> Rows:
    """An object on each line, unless the first line opens a list, or an indented object."""
    has_rows = False
    for number, line in enumerate(_lines(file), start=1):
        if line.isspace() and len(line) <= MAX_ROW_CHARACTERS:
            continue
        if not has_rows and (re.match(r"\s*\[\s*([{\]]|$)", line) or line.strip() == "{"):
            yield from _JsonDocument(path, file, line, number).rows()
            return
        has_rows = True
        yield f"{path}, line {number}", _flaw(line) or parse_json(line)


class _JsonDocument:
    """Values in a list or one after another, read through a window that holds a whole row."""

    def __init__(self, path: Path, file: TextIO, start: str, line: int) -> None:
        self._path, self._file, self._window, self._line = path, file, start, line
        self._at, self._has_more = 0, True

    def rows(self) -> Rows:
        in_list = self._take("[")
        for number in itertools.count(1):
            if in_list and self._take("]"):
                if self._peek():
                    raise self._broken(BadRow("not valid JSON", "text follows the list"))
                return
            if not self._peek():
                if in_list:
                    raise self._broken(BadRow("not valid JSON", "the file ends inside the list"))
                return
            yield f"{self._path}, line {self._line}, row {number}", self._value()
            self._take(",")

    def _value(self) -> object:
        try:
            value, end = _JSON.raw_decode(self._window, self._at)
        except json.JSONDecodeError as error:
            ran_out = self._has_more and error.msg.startswith("Unterminated")
            if ran_out or error.pos - self._at > MAX_ROW_CHARACTERS:
                raise self._broken(BadRow(TOO_LONG)) from None
            self._move_to(error.pos)
            raise self._broken(_bad_json(error)) from None
        except (ValueError, RecursionError) as error:
            raise self._broken(_bad_json(error)) from None
        flaw = _flaw(self._window[self._at : end])
        self._move_to(end)
        return flaw or value

    def _peek(self) -> str:
        while True:
            self._move_to(_BLANK.match(self._window, self._at).end())  # type: ignore[union-attr]
            if not self._has_more or len(self._window) - self._at > 1.1 * MAX_ROW_CHARACTERS:
                return self._window[self._at : self._at + 1]
            more = self._file.read(MAX_ROW_CHARACTERS)
            self._window, self._at, self._has_more = self._window[self._at :] + more, 0, bool(more)

    def _take(self, character: str) -> bool:
        found = self._peek() == character
        self._at += found
        return found

    def _move_to(self, position: int) -> None:
        self._line += self._window.count("\n", self._at, position)
        self._at = position

    def _broken(self, error: BadRow) -> InputError:
        """Where the next row starts is unknown, so this one cannot be skipped."""
        return InputError(f"{self._path}, line {self._line}: {error}")


class _CsvLines:
    """What the CSV reader reads. A row that is too long is passed over, and raises `BadRow`."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._again = file, ""
        self.done = self._size = self._quotes = 0

    def start_row(self) -> int:
        self._size = self._quotes = 0
        return self.done + 1

    def put_back(self, line: str) -> None:
        self._again, self.done = line, self.done - line.endswith("\n")

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        if not (line := self._read()):
            raise StopIteration
        if self._size <= MAX_ROW_CHARACTERS:
            return line
        while line and (self._quotes % 2 or not line.endswith("\n")):
            line = self._read()
        raise csv.Error("a quote is never closed") if self._quotes % 2 else BadRow(TOO_LONG)

    def _read(self) -> str:
        line, self._again = self._again or self._file.readline(MAX_ROW_CHARACTERS + 1), ""
        self.done += line.endswith("\n")
        self._size += len(line)
        self._quotes += line.count('"')
        return line


def _csv_rows(path: Path, file: TextIO) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines, header, reader = _CsvLines(file), None, None
    while True:
        start = lines.start_row()
        place = f"{path}, line {start}"
        try:
            reader = reader or _csv_reader(path, lines)
            if reader is None or (cells := next(reader, None)) is None:
                return
        except (csv.Error, BadRow) as error:
            is_long = isinstance(error, BadRow)
            flaw = error if is_long else BadRow("not valid CSV", f"{error}; check the quotes")
            # An open quote may have swallowed other rows.
            if not header or (not is_long and lines.done > start):
                raise InputError(f"{place}: {flaw}") from None
            yield place, flaw
            continue
        if not header:
            header = _check_header(cells, f"{path}, line {max(lines.done, start)}")
        elif (text := "".join(cells)).strip():
            yield place, _flaw(text) or _named_cells(header, cells)


def _csv_reader(path: Path, lines: _CsvLines) -> Iterator[list[str]] | None:
    """The header shows the separator."""
    separators = "\t" + _SEPARATORS if format_of(path) == ".tsv" else _SEPARATORS
    for line in lines:
        if named := re.fullmatch(r"sep=(.)\n", line):  # as Excel may write
            separators = named[1]
        elif line.strip(_SEPARATORS + ' "\n'):
            if flaw := _flaw(line):
                raise flaw
            lines.put_back(line)
            bare = re.sub(r'"[^"]*"', "", line)
            separator = max(separators, key=bare.count)
            is_spaced = f"{separator} " in bare
            return csv.reader(lines, delimiter=separator, skipinitialspace=is_spaced, strict=True)
    return None


def _check_header(cells: list[str], place: str) -> list[str]:
    names = [name for cell in cells if (name := cell.strip().lower())]
    if len(set(names)) < len(names):
        raise InputError(f"{place}: two columns have the same name")
    return cells


def _named_cells(header: list[str], cells: list[str]) -> object:
    if any(map(str.strip, cells[len(header) :] + header[len(cells) :])):
        detail = f"{len(cells)} for {len(header)} columns; quote text that holds the separator"
        return BadRow("the wrong number of cells", detail)
    return {name: cell for name, cell in zip(header, cells, strict=False) if name.strip()}
