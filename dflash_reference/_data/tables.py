"""Read the rows of Parquet files and of datasets, with only the wanted columns."""

import contextlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from .._base.errors import InputError, one_line
from . import files
from .counts import BadRow

_BATCH_ROWS, _BATCH_BYTES = 256, 2**24


@contextlib.contextmanager
def reading(what: str) -> Iterator[None]:
    """Turn the many kinds of error that Arrow and `datasets` raise into one line."""
    try:
        yield
    except (ImportError, InputError):
        raise
    except Exception as error:
        raise InputError(f"cannot read {what}: {one_line(error.__cause__ or error)}") from error


def dataset_rows(name: str, dataset: Any, wanted: Collection[str]) -> files.Rows:
    chosen, unread = _choose(dataset.column_names, wanted)
    with reading(name):
        rows = dataset.with_format(None).select_columns(chosen) if chosen else [{}] * len(dataset)
        for number, row in enumerate(rows, start=1):
            yield f"{name}, row {number}", _checked(row, unread)


def parquet_rows(path: Path, wanted: Collection[str]) -> files.Rows:
    from pyarrow.parquet import ParquetFile

    # With a buffer, a row group of any size is read page by page.
    with reading(str(path)), ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        chosen, unread = _choose(file.schema_arrow.names, wanted)
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        fits = (_BATCH_BYTES * g.num_rows // g.total_byte_size + 1 for g in groups if g.num_rows)
        batches = file.iter_batches(min([_BATCH_ROWS, *fits]), columns=chosen, use_threads=False)
        for number, row in enumerate((r for b in batches for r in _batch_rows(b, unread)), start=1):
            yield f"{path}, row {number}", row


def _batch_rows(batch: Any, unread: dict[str, str]) -> list[object]:
    """Convert a batch to Python. A row that is far too long is refused without that."""
    if batch.nbytes <= 4 * files.MAX_ROW_CHARACTERS:  # UTF-8 has up to 4 bytes a character
        return [_checked(row, unread) for row in batch.to_pylist()]
    rows = (row for at in range(len(batch)) for row in _batch_rows(batch[at : at + 1], unread))
    return list(rows) if len(batch) > 1 else [BadRow(files.TOO_LONG)]


def _choose(names: list[str], wanted: Collection[str]) -> tuple[list[str], dict[str, str]]:
    """Split columns into those to read and placeholders for the rest, which messages name."""
    chosen = [name for name in names if name.strip().lower() in wanted]
    return chosen, {name: "(not read)" for name in names if name not in chosen}


def _checked(row: dict[str, Any], unread: dict[str, str]) -> object:
    row = _without_nulls(row)
    return BadRow(files.TOO_LONG) if len(repr(row)) > files.MAX_ROW_CHARACTERS else row | unread


def _without_nulls(value: Any) -> Any:
    """Drop nulls and NaN at any depth. Arrow gives each object the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(v) for key, v in value.items() if v is not None and v == v}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
