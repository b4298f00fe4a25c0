"""The rows of Parquet files and of datasets. Only the wanted columns are read."""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from .._base.errors import InputError, one_line
from . import files
from .counts import BadRow

_BATCH_ROWS, _BATCH_BYTES = 256, 2**24
_MOST_BYTES_PER_CHARACTER = 4
_UNREAD = "(not read)"


def parquet_rows(path: Path, wanted: Collection[str]) -> files.Rows:
    return _placed(str(path), _read_parquet(path, wanted))


def dataset_rows(name: str, dataset: Any, wanted: Collection[str]) -> files.Rows:
    chosen, unread = _choose(dataset.column_names, wanted)
    rows = dataset.with_format(None).select_columns(chosen) if chosen else [{}] * len(dataset)
    return _placed(name, (_checked(row, unread) for row in rows))


def _choose(names: list[str], wanted: Collection[str]) -> tuple[list[str], dict[str, str]]:
    """The others keep their names, for messages."""
    chosen = [name for name in names if name.strip().lower() in wanted]
    return chosen, {name: _UNREAD for name in names if name not in chosen}


def _placed(name: str, rows: Iterable[object]) -> files.Rows:
    try:
        for number, row in enumerate(rows, start=1):
            yield f"{name}, row {number}", row
    except ImportError:
        raise
    except Exception as error:  # Arrow raises all kinds, for the file and for its values
        raise InputError(f"cannot read {name}: {one_line(error)}") from error


def _read_parquet(path: Path, wanted: Collection[str]) -> Iterator[object]:
    import pyarrow.parquet

    too_many_bytes = _MOST_BYTES_PER_CHARACTER * files.MAX_ROW_CHARACTERS
    # With a buffer, a row group of any size is read page by page.
    with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        chosen, unread = _choose(file.schema_arrow.names, wanted)
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            size = _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
            size = min(max(size, 1), _BATCH_ROWS)
            for batch in file.iter_batches(size, [index], chosen, use_threads=False):
                is_small = batch.nbytes <= too_many_bytes
                for part in (
                    [batch] if is_small else (batch[at : at + 1] for at in range(len(batch)))
                ):
                    if part.nbytes > too_many_bytes:
                        yield BadRow(files.TOO_LONG)
                    else:
                        yield from (_checked(row, unread) for row in part.to_pylist())


def _checked(row: dict[str, Any], unread: dict[str, str]) -> object:
    row = _without_nulls(row)
    return BadRow(files.TOO_LONG) if len(repr(row)) > files.MAX_ROW_CHARACTERS else row | unread


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all the others, which would show in a tool's JSON."""
    if isinstance(value, dict):
        return {
            key: _without_nulls(item)
            for key, item in value.items()
            if item is not None and item == item  # NaN is an empty cell too
        }
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
