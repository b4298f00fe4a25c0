"""Finished rows in the order in which they finish, kept so that a run can go on."""

import contextlib
import json
import logging
import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from .._base.errors import InputError, writing
from .._base.migrations import migrate_journal
from .._settings.changes import differences

_log = logging.getLogger(__name__)

FORMAT_VERSION = 2
DEFAULT_DTYPE = "default_dtype"  # among the settings of a run that began without --dtype
_START = b'{"format_version": '
_OFFSET_BYTES = 8
_SECONDS_BETWEEN_SYNCS = 5.0


class Entry(NamedTuple):
    row: int  # in the data, from 1
    digest: str  # of what the data has there
    answers: int  # 0 if the row is copied
    changes: list[str]
    output: dict[str, Any]
    variant: int = 0  # which of the row's --answers; stored unless 0


class Journal:
    """An append-only log of rows. An index on disk finds each row's line, so memory stays flat.

    The file appears with its first row, so a run that fails before that binds nothing.
    """

    def __init__(self, path: Path, files: contextlib.ExitStack, variants: int) -> None:
        """Open the journal. Variants past the first `variants` stay in it, but are not found."""
        self.path, self._files, self.variants = path, files, variants
        self._reader: BinaryIO | None = None
        self._writer: BinaryIO | None = None
        self._settings: dict[str, Any] = {}
        self._size, self._synced = 0, time.monotonic()
        self.last_row = 0
        self.outputs: set[str] = set()  # the SHA-256 of each file that was written as the output
        with writing(str(path)):
            index = tempfile.TemporaryFile(buffering=0, dir=path.parent)  # noqa: SIM115
            self._index = files.enter_context(index)
            if path.exists():
                self._load()

    def require(self, settings: Mapping[str, Any]) -> None:
        """Record settings that decide the answers, or raise if the earlier rows had others."""
        if self._size and (changes := differences(self._settings, settings)):
            raise cannot_resume("; ".join(changes))
        self._settings.update(settings)

    def remember(self, name: str, value: Any) -> Any:
        """Record a value that may change later, and return the one that the first row had."""
        return self._settings.setdefault(name, value)

    def recall(self, name: str) -> Any:
        """Return the value that was recorded for the earlier rows, if any."""
        return self._settings.get(name)

    def find(self, row: int) -> Iterator[Entry]:
        """Yield the row's finished variants, in order."""
        for variant in range(self.variants if row <= self.last_row else 0):
            self._seek_index(row, variant)
            if offset := int.from_bytes(self._index.read(_OFFSET_BYTES)):
                self._reader = self._reader or self._files.enter_context(self.path.open("rb"))
                self._reader.seek(offset)
                yield _entry(json.loads(self._reader.readline()))

    def add(self, entry: Entry) -> None:
        with writing(str(self.path)):
            if not self._size:
                self._append({"format_version": FORMAT_VERSION, "settings": self._settings})
            offset, record = self._size, entry._asdict()
            if not entry.variant:
                del record["variant"]
            self._append(record)
            self._index_entry(entry, offset)

    def add_output(self, sha256: str) -> None:
        if sha256 not in self.outputs:
            with writing(str(self.path)):
                self._append({"output_sha256": sha256}, sync=True)
            self.outputs.add(sha256)

    def _load(self) -> None:
        damaged = 0
        with self.path.open("rb") as file:
            header = file.readline()
            if not (header.startswith(_START) or _START.startswith(header)):
                raise InputError(f"{self.path} is not from regenerate: choose another --out")
            if not header.endswith(b"\n"):
                return
            self._settings, self._size = self._read_header(header), len(header)
            for line in file:
                if not line.endswith(b"\n"):  # torn, so the next line takes its place
                    break
                try:
                    self._load_line(json.loads(line))
                except (ValueError, TypeError, KeyError):
                    damaged += 1
                self._size += len(line)
        if damaged:
            _log.warning("Passed over %d damaged line(s) in %s.", damaged, self.path)

    def _read_header(self, line: bytes) -> dict[str, Any]:
        try:
            header = json.loads(line)
            if header["format_version"] <= FORMAT_VERSION:
                return dict(migrate_journal(header)["settings"])
        except (ValueError, TypeError, KeyError):
            raise InputError(f"{self.path} is damaged: choose another --out") from None
        raise InputError(f"a newer release wrote {self.path}: upgrade this package")

    def _load_line(self, record: dict[str, Any]) -> None:
        if "output_sha256" in record:
            self.outputs.add(record["output_sha256"])
        elif (entry := _entry(record)).variant in range(self.variants):
            self._index_entry(entry, self._size)

    def _index_entry(self, entry: Entry, offset: int) -> None:
        self.last_row = max(self.last_row, entry.row)
        self._seek_index(entry.row, entry.variant)
        _write_all(self._index, offset.to_bytes(_OFFSET_BYTES))

    def _seek_index(self, row: int, variant: int) -> None:
        self._index.seek((row * self.variants + variant) * _OFFSET_BYTES)

    def _append(self, record: object, sync: bool = False) -> None:
        if self._writer is None:
            # With no buffer, a killed process loses nothing, and a full disk shows at once.
            self._writer = self._files.enter_context(self.path.open("ab", buffering=0))
            self._writer.truncate(self._size)
            if self._reader:  # its buffer may hold the torn line
                self._reader.close()
                self._reader = None
        _write_all(self._writer, line := as_line(record))
        self._size += len(line)
        if sync or time.monotonic() - self._synced > _SECONDS_BETWEEN_SYNCS:
            os.fsync(self._writer.fileno())
            self._synced = time.monotonic()


def as_line(record: object) -> bytes:
    """Encode a line of JSONL. Values that JSON lacks, such as a table's dates, become strings."""
    return json.dumps(record, ensure_ascii=False, default=str).encode() + b"\n"


def cannot_resume(why: str) -> InputError:
    return InputError(f"cannot resume: {why}. Restore that, or choose another --out")


def _entry(record: dict[str, Any]) -> Entry:
    record = {"variant": 0, **record}
    return Entry(*(record[name] for name in Entry._fields))


def _write_all(file: BinaryIO, data: bytes) -> None:
    while data:
        data = data[file.write(data) :]
