"""Read the rows of JSON Lines and JSON files. A malformed row is a `BadRow`."""

import contextlib
import json
import re
from pathlib import Path
from typing import TextIO

from .._base.errors import InputError
from . import files
from .counts import BadRow

_BETWEEN_ROWS = re.compile(rf"[\s,{files.BOM}]+")
_MEMBER = re.compile(r'\s*[{,]\s*("(?:[^"\\]|\\.)*+")\s*:\s*')
_LIST_OF_OBJECTS = re.compile(r"\[\s*(?={)")
_MAX_WRAPPERS, _ROWS_TO_LOOK_AT = 4, 10
# Table exports write NaN for an empty cell.
_JSON = json.JSONDecoder(parse_constant=lambda _: None)


def parse_json(text: str) -> object:
    """Parse JSON, and return a `BadRow` if it is not valid."""
    try:
        return _JSON.decode(text)
    except (ValueError, RecursionError) as error:
        return _bad_json(error)


def json_rows(path: Path, options: files.ReadOptions) -> files.Rows:
    """Stream a file's rows. One with an unknown ending, such as a pipe, is read as JSON too."""
    with files.open_text(path, options.encoding) as file:
        for place, row in _line_rows(path, file, options):
            if (
                isinstance(row, BadRow)
                and row.reason == "not valid JSON"
                and not files.format_of(path)
            ):
                row = BadRow(
                    row.reason, f"a file is read as JSON unless it ends in {files.ENDINGS}"
                )
            yield place, row


def _bad_json(error: Exception) -> BadRow:
    return BadRow("not valid JSON", getattr(error, "msg", "a number too long, or nesting too deep"))


def _line_rows(path: Path, file: TextIO, options: files.ReadOptions) -> files.Rows:
    """Read a row from each line, unless the first line opens a larger document."""
    last = 0
    for number, piece in files.numbered_lines(file):
        line = piece.lstrip(files.BOM)  # files that were joined each bring their own
        if number == last or (not line.strip() and len(piece) <= files.MAX_ROW_CHARACTERS):
            continue
        if not last and _opens_document(path, line.strip(), options):
            yield from _document_rows(path, file, line.lstrip(), number, options)
            return
        last = number
        yield f"{path}, line {number}", files.flaw_in(piece) or parse_json(line)


def _opens_document(path: Path, line: str, options: files.ReadOptions) -> bool:
    if line == "{" or re.match(r"\[\s*([{\]]|$)", line):
        return True
    if not line.startswith("{") or files.format_of(path) in (".jsonl", ".ndjson"):
        return False
    return line.endswith(("[", "{", ",")) or _find_wrapped_rows(line, options) is not None


def _document_rows(
    path: Path, file: TextIO, text: str, line: int, options: files.ReadOptions
) -> files.Rows:
    """Decode a list's items, or consecutive values, one by one from a buffer that holds a row.

    Streaming parsers such as ijson refuse NaN, and cannot name or skip a row with damaged text.
    """
    limit = files.MAX_ROW_CHARACTERS
    text += (more := file.read(limit))
    keys, at = _find_wrapped_rows(text, options) or ([], int(text.startswith("[")))
    if keys:
        options.warn(
            f"The rows of {path} are the list under {'.'.join(keys)}. Nothing else is read."
        )
    closing, number, line = "]" if at else "", 0, line + text.count("\n", 0, at)
    while True:
        if more and len(text) - at < 1.1 * limit:
            text, at = text[at:] + (more := file.read(limit)), 0
        elif gap := _BETWEEN_ROWS.match(text, at):
            at, line = gap.end(), line + gap[0].count("\n")
        elif text[at : at + 1] in ("", closing):
            break
        else:
            try:
                value, end = _JSON.raw_decode(text, at)
            except (ValueError, RecursionError) as error:  # the next row's start is unknown
                end = getattr(error, "pos", at)
                if end - at > limit or (more and "Unterminated" in str(error)):
                    raise InputError(f"{path}, line {line}: {files.TOO_LONG}") from None
                line += text.count("\n", at, end)
                raise InputError(f"{path}, line {line}: {_bad_json(error)}") from None
            number += 1
            yield f"{path}, line {line}, row {number}", files.flaw_in(text[at:end]) or value
            at, line = end, line + text.count("\n", at, end)
    if closing and (flaw := _flaw_after_list(text[at:] + file.read(limit), keys, options)):
        raise InputError(f"{path}, line {line}: {flaw}")


def _flaw_after_list(rest: str, keys: list[str], options: files.ReadOptions) -> str | None:
    """Check the text from a list's closing bracket on, which may only close its wrappers."""
    if not rest:
        return "not valid JSON: the file ends inside the list"
    without_rows = '{"":' * len(keys) + "[" + rest
    if other := _find_wrapped_rows(without_rows, options):
        return f"both {keys[-1]} and {other[0][-1]} hold rows: save each list to its own file"
    if isinstance(parse_json(without_rows), BadRow):
        return "not valid JSON: text follows the list" + (f" under {keys[-1]}" if keys else "")
    return None


def _find_wrapped_rows(
    text: str, options: files.ReadOptions, at: int = 0, depth: int = 1
) -> tuple[list[str], int] | None:
    """Find the rows in an object such as {"data": [...]}: the keys above them, and their offset.

    An object with a column of its own is a row. `text` may end before the object does.
    """
    found = None
    try:
        while member := _MEMBER.match(text, at):
            key, at = json.loads(member[1]), member.end()
            start = _LIST_OF_OBJECTS.match(text, at)
            columns = _first_columns(text, start.end()) if start else {}
            if options.has_main_column([key]):  # such as conversations, which may wrap chats too
                lists = (name for name, value in columns.items() if isinstance(value, list))
                if not options.has_main_column(lists):
                    return None
            if not found and start and options.has_main_column(columns):
                found = [key], start.end()
            elif not found and text.startswith("{", at) and depth < _MAX_WRAPPERS:
                inner = _find_wrapped_rows(text, options, at, depth + 1)
                found = inner and ([key, *inner[0]], inner[1])
            at = _JSON.raw_decode(text, at)[1]
    except (ValueError, RecursionError):
        pass  # the caller names the error when it gets there
    return found


def _first_columns(text: str, at: int) -> dict[str, object]:
    """Merge the first objects of a list, so that one incomplete row does not hide its columns."""
    columns: dict[str, object] = {}
    with contextlib.suppress(ValueError):
        for _ in range(_ROWS_TO_LOOK_AT):
            row, at = _JSON.raw_decode(text, at)
            columns |= row if isinstance(row, dict) else {}
            at = gap.end() if (gap := _BETWEEN_ROWS.match(text, at)) else at
    return columns
