"""Read the rows of Parquet files and of datasets, with only the wanted columns."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .._base.errors import InputError, one_line
from . import files
from .counts import BadRow
from .rows import TOOL_KEYS
from .tool_order import restore_order

_BATCH_ROWS, _BATCH_BYTES = 256, 2**24
_STRUCT_OF_TOOL = re.compile(r"\b(properties|arguments): struct<")


class _Layout(NamedTuple):
    """How a table's columns are read."""

    chosen: list[str]
    unread: dict[str, str]  # placeholders for the others, so that messages can name them
    struct_tools: set[str]  # those with tool schemas whose keys Arrow has reordered


@contextlib.contextmanager
def reading(what: str) -> Iterator[None]:
    """Turn the many kinds of error that Arrow and `datasets` raise into one line."""
    try:
        yield
    except (ImportError, InputError):
        raise
    except Exception as error:
        raise InputError(f"cannot read {what}: {one_line(error.__cause__ or error)}") from error


def dataset_rows(name: str, dataset: Any, options: files.ReadOptions) -> files.Rows:
    layout = _layout(name, dataset.features.arrow_schema, options)
    with reading(name):
        rows = (
            dataset.with_format(None).select_columns(layout.chosen)
            if layout.chosen
            else [{}] * len(dataset)
        )
        for number, row in enumerate(rows, start=1):
            yield f"{name}, row {number}", _checked(row, layout)


def parquet_rows(path: Path, options: files.ReadOptions) -> files.Rows:
    from pyarrow.parquet import ParquetFile

    # With a buffer, a row group of any size is read page by page.
    with reading(str(path)), ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        layout = _layout(str(path), file.schema_arrow, options)
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        fits = (_BATCH_BYTES * g.num_rows // g.total_byte_size + 1 for g in groups if g.num_rows)
        batches = file.iter_batches(
            min([_BATCH_ROWS, *fits]), columns=layout.chosen, use_threads=False
        )
        for number, row in enumerate((r for b in batches for r in _batch_rows(b, layout)), start=1):
            yield f"{path}, row {number}", row


def _batch_rows(batch: Any, layout: _Layout) -> list[object]:
    """Convert a batch to Python. A row that is far too long is refused without that."""
    if batch.nbytes <= 4 * files.MAX_ROW_CHARACTERS:  # UTF-8 has up to 4 bytes a character
        rows = batch.to_pylist()
        for field in batch.schema:
            if re.search(r"arrow\.json|map<", str(field.type)):
                for row in rows:
                    row[field.name] = _decoded(row[field.name], field.type)
        return [_checked(row, layout) for row in rows]
    parts = (row for at in range(len(batch)) for row in _batch_rows(batch[at : at + 1], layout))
    return list(parts) if len(batch) > 1 else [BadRow(files.TOO_LONG)]


def _decoded(value: Any, kind: Any) -> Any:
    """Turn Arrow's JSON text and maps, at any depth, into Python's own values."""
    if value is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if hasattr(kind, "item_type"):
        return {str(key): _decoded(item, kind.item_type) for key, item in value}
    if isinstance(value, dict):
        return {key: _decoded(item, kind.field(key).type) for key, item in value.items()}
    return [_decoded(item, kind.value_type) for item in value] if isinstance(value, list) else value


def _layout(name: str, schema: Any, options: files.ReadOptions) -> _Layout:
    chosen = [column for column in schema.names if column.strip().lower() in options.wanted]
    structs = [each for each in chosen if _STRUCT_OF_TOOL.search(str(schema.field(each).type))]
    if structs:
        options.warn(
            f"{name} stores {' and '.join(structs)} as Arrow structs, which lose the order of a "
            "tool's keys, so the text may differ from what is served. JSON text keeps the order."
        )
    unread = {column: "(not read)" for column in schema.names if column not in chosen}
    return _Layout(chosen, unread, {each for each in structs if each.strip().lower() in TOOL_KEYS})


def _checked(row: dict[str, Any], layout: _Layout) -> object:
    row = _without_nulls(row)
    for key in layout.struct_tools & row.keys():
        tools = row[key]
        row[key] = list(map(restore_order, tools if isinstance(tools, list) else [tools]))
    return (
        BadRow(files.TOO_LONG) if len(repr(row)) > files.MAX_ROW_CHARACTERS else row | layout.unread
    )


def _without_nulls(value: Any) -> Any:
    """Drop nulls and NaN at any depth. Arrow gives each object the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(v) for key, v in value.items() if v is not None and v == v}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
