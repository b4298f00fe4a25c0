"""Read the rows of CSV and TSV files. A malformed row is a `BadRow`."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .._base.errors import InputError
from . import files
from .counts import BadRow

_SEPARATORS = ",;\t|"
_MAX_TITLE_LINES = 30


class _Header(NamedTuple):
    """A line that may be the header, with the dialect that it shows."""

    number: int
    line: str
    dialect: dict[str, Any]
    names: list[str]  # without blank ones


def csv_rows(path: Path, options: files.ReadOptions) -> files.Rows:
    """Stream the rows below the header. Where files were joined, each header starts a table."""
    csv.field_size_limit(max(csv.field_size_limit(), files.MAX_ROW_CHARACTERS + 1))
    with files.open_text(path, options.encoding) as file:
        first, lines = _find_header(path, files.numbered_lines(file), options)
        if first is None:
            return
        dialect, header = first.dialect, list[str]()
        is_tsv, swallowing = files.format_of(path) == ".tsv" and dialect["delimiter"] == "\t", False
        if is_tsv and path.is_file() and _has_literal_quotes(path, first, options):
            dialect = dialect | {"quoting": csv.QUOTE_NONE}
        for number, line in lines:
            place = f"{path}, line {number}"
            cells = _read_record(line, lines, place, dialect)
            if isinstance(cells, BadRow):
                if not header:
                    raise InputError(f"{place}: {cells}")
                yield place, cells
            elif not header or _repeats(header, cells, options):
                if len(set(names := _names(cells))) < len(names):
                    raise InputError(f"{place}: two columns have the same name")
                if header:
                    options.warn(f"{path} has its header more than once, so it is read as joined.")
                header = cells
            elif any(map(str.strip, cells)) and not _named_separator(line):
                if is_tsv and not swallowing and _looks_like_rows(cells):
                    swallowing = True
                    options.warn(f"{place}: quotes make one row of lines that look like several.")
                yield place, _named_cells(header, cells)


def _find_header(
    path: Path, lines: files.Lines, options: files.ReadOptions
) -> tuple[_Header | None, files.Lines]:
    """Find the first line that names a known column. Return it, and the lines from it on."""
    separators = "\t" + _SEPARATORS if files.format_of(path) == ".tsv" else _SEPARATORS
    above: list[_Header] = []
    lines, ahead = itertools.tee(lines)
    for number, line in ahead:
        if named := _named_separator(line):
            separators = named
        elif line.strip(_SEPARATORS + ' "\n'):
            header = _as_header(number, line, separators)
            # One known word in a table without a header does not make the rows above it a title.
            is_plain = len(options.wanted.intersection(header.names)) > 1 or all(
                len(each.names) < max(len(header.names), 2) for each in above
            )
            if is_plain and options.has_main_column(header.names):
                if above:
                    options.warn(f"The header of {path} is line {number}. No line above is read.")
                break
            above.append(header)
            if len(above) > _MAX_TITLE_LINES or len(line) > files.MAX_ROW_CHARACTERS:
                header = _likeliest(above)
                break
    else:
        if not above:
            return None, lines
        header = _likeliest(above)
    return header, itertools.dropwhile(lambda line: line[0] < header.number, lines)


def _likeliest(lines: list[_Header]) -> _Header:
    """Choose the header of a table with no known column, for the error that lists its names."""
    return next((line for line in lines if len(line.names) > 1), lines[0])


def _as_header(number: int, line: str, separators: str) -> _Header:
    bare = re.sub(r'"[^"]*"', "", line)
    separator = max(separators, key=bare.count)
    dialect: dict[str, Any] = {"delimiter": separator, "skipinitialspace": f"{separator} " in bare}
    return _Header(number, line, dialect, _names(next(csv.reader([line], **dialect))))


def _named_separator(line: str) -> str | None:
    """Return the separator from a line such as "sep=;", which Excel reads and exports write."""
    named = re.fullmatch(rf"{files.BOM}?sep=(.)\n", line)
    return named[1] if named else None


def _has_literal_quotes(path: Path, header: _Header, options: files.ReadOptions) -> bool:
    """Tell whether a TSV file is the kind without quoting, in which each line is a row.

    Lines vote. A whole row with an unpaired quote is for that. A part of a row is against it, and
    a quoted cell of several lines leaves at least one; so is a cell with doubled quotes.
    """
    tabs, first, unpaired, quoted = header.line.count("\t"), 0, 0, 0
    with files.open_text(path, options.encoding) as file:
        for number, line in files.numbered_lines(file):
            if number <= header.number or line.isspace():
                continue
            if line.count("\t") != tabs or (line.startswith("\t") and header.line[0] != "\t"):
                quoted += 1
            elif '"' in line and not _is_whole_record(line):
                first, unpaired = first or number, unpaired + 1
            elif '""' in line:
                quoted += any(
                    cell[:1] == '"' and '""' in cell[1:-1] for cell in line.strip().split("\t")
                )
    if unpaired > quoted:
        options.warn(
            f"{path}, line {first}: a quote encloses no cell, so the file's quotes are read as "
            "text. If they do enclose cells, end the file's name in .csv."
        )
    return unpaired > quoted


def _looks_like_rows(cells: list[str]) -> bool:
    """Tell whether a TSV record's first and last lines would each be a row without its quotes."""
    lines = "\t".join(cells).split("\n")
    ends = lines[0].count("\t"), lines[-1].count("\t")
    return len(lines) > 1 and ends[0] == ends[1] == len(cells) - 1 > 0


def _is_whole_record(line: str) -> bool:
    try:
        return bool(next(csv.reader([line], delimiter="\t", strict=True)))
    except csv.Error:
        return False


def _read_record(
    line: str, rest: files.Lines, place: str, dialect: dict[str, Any]
) -> list[str] | BadRow:
    """Parse the record that starts with `line`, and take its further lines from `rest`."""
    lines = _record_lines(line, rest, place, is_quoted="quoting" not in dialect)
    reader = csv.reader(lines, strict=True, **dialect)
    try:
        cells = next(reader)
    except BadRow as error:
        return error
    except csv.Error as error:
        flaw = BadRow("not valid CSV", f"{error}; enclose the cell in quotes, and double its own")
        if reader.line_num > 1:  # an open quote may have swallowed other rows
            raise InputError(f"{place}: {flaw}") from None
        return flaw
    return files.flaw_in("".join(cells)) or cells


def _record_lines(first: str, rest: files.Lines, place: str, is_quoted: bool) -> Iterator[str]:
    """Feed `csv` one record. An over-long one is skipped up to its closing quote, and refused."""
    size = quotes = 0
    for line in itertools.chain([first], (line for _, line in rest)):
        if size + len(line) <= files.MAX_ROW_CHARACTERS:
            yield line if size else line.lstrip(files.BOM)  # joined files each bring their own
        size, quotes = size + len(line), quotes + is_quoted * line.count('"')
        if size > files.MAX_ROW_CHARACTERS and quotes % 2 == 0 and line.endswith("\n"):
            break
    if size > files.MAX_ROW_CHARACTERS and quotes % 2:
        raise InputError(f"{place}: not valid CSV: a quote is never closed")
    if size > files.MAX_ROW_CHARACTERS:
        raise BadRow(files.TOO_LONG)


def _names(cells: list[str]) -> list[str]:
    return [name for cell in cells if (name := cell.strip().lower())]


def _repeats(header: list[str], cells: list[str], options: files.ReadOptions) -> bool:
    """Tell whether a record is a header again, perhaps in another order or with other extras."""
    names, old_names = set(_names(cells)), set(_names(header))
    known = options.wanted & old_names
    return names == old_names or (len(known) > 1 and known <= names)


def _named_cells(header: list[str], cells: list[str]) -> object:
    if any(map(str.strip, cells[len(header) :] + header[len(cells) :])):
        detail = f"{len(cells)} for {len(header)} columns; quote text that holds the separator"
        return BadRow("the wrong number of cells", detail)
    return {name: cell for name, cell in zip(header, cells, strict=False) if name.strip()}
