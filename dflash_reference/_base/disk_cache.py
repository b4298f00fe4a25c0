"""A folder of checksummed entries with a bounded size, which threads and processes share."""

import contextlib
import hashlib
import json
import logging
import os
import re
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable, Container, Iterable
from pathlib import Path
from typing import BinaryIO, TypeVar

import filelock

from .errors import WriteError, one_line
from .files import UNFINISHED
from .heartbeat import beat

_log = logging.getLogger(__name__)

_T = TypeVar("_T")
FOLDER_VARIABLE = "DFLASH_CACHE_DIR"
_ENDING = ".cached"
_OWN_FILE = re.compile(rf"([0-9a-f]{{32}})(\{_ENDING}|\.\w+\{UNFINISHED})")  # no other is deleted
_CHECKSUM_BYTES, _DISK_BLOCK, READ_BYTES = 4, 4096, 2**22
_ABANDONED_SECONDS, _LOCK_SECONDS = 3600, 120


def cache_root(given: str | Path | None) -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "dflash-reference")
    return Path(os.path.expanduser(given or os.environ.get(FOLDER_VARIABLE) or usual))


def key_of(*values: object) -> str:
    """Hash everything that decides an entry's content."""
    text = json.dumps(
        values, sort_keys=True, default=lambda v: sorted(v) if type(v) is set else str(v)
    )
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def hash_files(paths: Iterable[Path]) -> list[str]:
    digests = []
    for path in paths:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digests


def hash_code(*patterns: str) -> list[str]:
    """Hash modules of this package, so that a release or an edit makes their entries stale."""
    package = Path(__file__).parents[1]
    return hash_files(path for pattern in patterns for path in sorted(package.glob(pattern)))


def size_on_disk(size: int) -> int:
    """Return the bytes that an entry of this size takes of the budget."""
    return _whole_blocks(size + _CHECKSUM_BYTES)


def _whole_blocks(size: int) -> int:
    return -(-size // _DISK_BLOCK) * _DISK_BLOCK


class DiskCache:
    """Stores entries by key, for their owner alone. A failure is a warning and a miss.

    To make room it evicts the least recently used, except for the keys in `needed`: a run that
    outgrows the budget would otherwise evict each entry before it comes back to it. It leaves
    `spare` bytes of the disk free. `_lock` guards `_victims`, the files' names and `_usage`.
    """

    def __init__(
        self, folder: Path, budget: int, flag: str, needed: Container[str] = (), spare: int = 0
    ) -> None:
        self.folder, self._budget, self._flag = folder, budget, flag
        self._needed, self._spare = needed, spare
        self._lock = filelock.FileLock(folder / "usage.lock", _LOCK_SECONDS)
        self._usage = folder / "usage.bytes"  # holds the bytes in use, to spare a scan per write
        self._victims: list[tuple[int, str]] | None = None  # time of last use and key, oldest last
        self.has_room = True  # until the budget or the disk is full
        self._warned: dict[str, object] = {}

    def read(self, key: str, load: Callable[[BinaryIO], _T]) -> _T | None:
        """Load an entry, if it is there and whole. The file has a checksum after the content."""
        path = self._path(key)
        try:
            with path.open("rb") as file:
                if _is_whole(file, key):
                    with contextlib.suppress(OSError):  # a read-only cache still serves
                        os.utime(path)
                    file.seek(0)
                    return load(file)
            self._warn("damaged", f"The cache entry {path} is damaged, so it is computed again.")
            self._remove(path)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except WriteError:
            raise
        except OSError as error:
            self._warn("read", f"Cannot read the cache in {self.folder}: {_cause(error)}.")
        return None

    def write(self, key: str, size: int, blocks: Iterable[bytes | memoryview]) -> bool:
        """Store blocks of `size` bytes in all, if there is room, and tell whether there was.

        It does not sync: after a power cut, the checksum shows a torn entry.
        """
        partial = None
        try:
            if not (self.has_room and (partial := self._reserve(key, size))):
                return False
            checksum = zlib.crc32(key.encode())
            with partial.open("r+b") as file:
                for block in blocks:
                    beat()
                    file.write(block)
                    checksum = zlib.crc32(block, checksum)
                file.write(checksum.to_bytes(_CHECKSUM_BYTES))
            with self._locked():  # a scan could count a file twice, or never, as it is renamed
                if not self._path(key).exists():  # or another writer came first
                    partial.replace(self._path(key))
                    partial = None
            return True
        except (OSError, NotImplementedError) as error:  # the latter where files have no locks
            self._stop_writing(_cause(error))
            return False
        finally:
            if partial:
                self._remove(partial)

    def trim(self) -> set[str]:
        """Evict down to the budget, which may have been larger, and return the keys that stay."""
        try:
            with self._locked():
                return self._scan()
        except (OSError, NotImplementedError) as error:
            self._stop_writing(_cause(error))
            return set()

    def _path(self, key: str) -> Path:
        return self.folder / (key + _ENDING)

    def _locked(self) -> contextlib.AbstractContextManager[object]:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        return self._lock.acquire(poll_interval=0.005)

    def _reserve(self, key: str, size: int) -> Path | None:
        """Make room, and create a file of the entry's full size, which others' scans will count."""
        cost = size_on_disk(size)
        with self._locked():
            if self._victims is None or self._used() is None:
                self._scan()
            room = self._budget - cost
            if room < 0 or (used := self._evict(self._used() or 0, room)) > room:
                full = f"The cache in {self.folder} has no room for {cost / 2**30:.2g} GiB more"
                self._warn("budget", f"{full}, so some work will be repeated: raise {self._flag}.")
                self.has_room = room < 0  # then only this entry is too large
                return None
            if shutil.disk_usage(self.folder).free < cost + self._spare:
                self._stop_writing("its disk is nearly full")
                return None
            self._usage.write_text(str(used + cost))
            descriptor, name = tempfile.mkstemp(UNFINISHED, f"{key}.", self.folder)
            with open(descriptor, "wb") as file:
                file.truncate(size + _CHECKSUM_BYTES)
            return Path(name)

    def _used(self) -> int | None:
        try:
            return int(self._usage.read_text())
        except (FileNotFoundError, ValueError):
            return None

    def _scan(self) -> set[str]:
        """Count the bytes in use afresh, list what may be evicted, and keep to the budget."""
        used, entries = 0, []
        for file in os.scandir(self.folder):
            beat()
            if name := _OWN_FILE.fullmatch(file.name):
                with contextlib.suppress(FileNotFoundError):
                    status = file.stat()
                    if name[2] == _ENDING:
                        entries.append((name[1] in self._needed, status.st_mtime_ns, name[1]))
                    elif time.time() - status.st_mtime > _ABANDONED_SECONDS:
                        os.unlink(file)
                        continue
                    used += _whole_blocks(status.st_size)
        self._victims = [(last_use, key) for _, last_use, key in sorted(entries, reverse=True)]
        self._evict(used, self._budget)
        keys = {key for _, key in self._victims}
        self._victims = [victim for victim in self._victims if victim[1] not in self._needed]
        return keys

    def _evict(self, used: int, limit: int) -> int:
        while used > limit and self._victims:
            last_use, key = self._victims.pop()
            with contextlib.suppress(FileNotFoundError):
                if (status := self._path(key).stat()).st_mtime_ns == last_use:  # or it is in use
                    self._path(key).unlink()
                    used -= _whole_blocks(status.st_size)
        self._usage.write_text(str(used))
        return used

    def _remove(self, path: Path) -> None:
        with contextlib.suppress(OSError, NotImplementedError), self._locked():
            size = _whole_blocks(path.stat().st_size)
            path.unlink()
            if (used := self._used()) is not None:
                self._usage.write_text(str(max(used - size, 0)))

    def _stop_writing(self, cause: str) -> None:
        self.has_room = False
        problem = f"Cannot write to the cache in {self.folder}: {cause}"
        self._warn("write", f"{problem}. Training goes on; --cache-dir names another folder.")

    def _warn(self, kind: str, message: str) -> None:
        """Log the first warning of each kind."""
        if self._warned.setdefault(kind, mine := object()) is mine:
            _log.warning("%s", message)


def _is_whole(file: BinaryIO, key: str) -> bool:
    left, checksum = os.fstat(file.fileno()).st_size - _CHECKSUM_BYTES, zlib.crc32(key.encode())
    while left > 0 and (block := file.read(min(left, READ_BYTES))):
        beat()
        left, checksum = left - len(block), zlib.crc32(block, checksum)
    return file.read() == checksum.to_bytes(_CHECKSUM_BYTES)


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or one_line(error)
