"""Files and folders that are whole or absent, even after a power cut."""

import contextlib
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import filelock

from .errors import InputError
from .heartbeat import beat

UNFINISHED = ".partial"
_BYTES_BETWEEN_SYNCS = 2**30


@contextlib.contextmanager
def atomic_file(path: Path, scratch: Path | None = None) -> Iterator[BinaryIO]:
    """Yield a file to write, in `scratch` or beside `path`, which then replaces `path`."""
    path = Path(os.path.realpath(path))  # a link stays a link
    if path.exists() and not path.is_file():
        raise OSError("it is not a regular file")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = (scratch or path.parent) / (path.name + UNFINISHED)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


@contextlib.contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yield a folder to fill, which then takes the place of `folder`."""
    partial = folder.with_name(folder.name + UNFINISHED)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        _sync(partial)
    except BaseException:
        shutil.rmtree(partial, ignore_errors=True)
        raise
    remove_folder(folder)
    partial.rename(folder)
    _sync(folder.parent)


@contextlib.contextmanager
def added_folder(folder: Path) -> Iterator[Path]:
    """Yield a folder to fill, which then becomes `folder`. None of a user's files is removed."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(UNFINISHED, dir=folder.parent) as scratch:
        partial = Path(scratch, folder.name)  # the scratch folder itself is for its owner alone
        partial.mkdir()
        yield partial
        _sync(partial)
        partial.rename(folder)  # fails if a file has appeared there meanwhile
    _sync(folder.parent)


@contextlib.contextmanager
def locked_folder(folder: Path) -> Iterator[None]:
    """Create `--out` and keep other runs out of it. If nothing is written, nothing is left."""
    lock = filelock.FileLock(folder / ".lock", blocking=False)
    new = [each for each in (folder, *folder.parents) if not os.path.lexists(each)]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        remedy = "stop that one, or choose another --out"
        raise InputError(f"another run is using {folder}: {remedy}") from None
    except OSError as error:
        raise InputError(f"cannot write to --out {folder}: {error.strerror}") from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            if new and os.listdir(folder) == [".lock"]:
                os.unlink(lock.lock_file)
                for each in new:
                    each.rmdir()
        lock.release()


def remove_folder(folder: Path) -> None:
    """Remove a folder, renaming it first so that half of it is never taken for the whole."""
    aside = folder.with_name(f"{folder.name}.old{UNFINISHED}")
    shutil.rmtree(aside, ignore_errors=True)
    with contextlib.suppress(FileNotFoundError):
        folder.rename(aside)
        shutil.rmtree(aside, ignore_errors=True)


def write_json(path: Path, document: object) -> None:
    write_text(path, json.dumps(document, indent=2) + "\n")


def write_text(path: Path, text: str) -> None:
    write_blocks(path, [text.encode(errors="surrogateescape")])  # a path need not be UTF-8


def write_blocks(path: Path, blocks: Iterable[bytes | memoryview]) -> int:
    """Write and sync a file, and return its CRC-32."""
    checksum = unsynced = 0
    with path.open("wb") as file:
        for block in blocks:
            beat()
            unsynced += file.write(block)
            checksum = zlib.crc32(block, checksum)
            if unsynced > _BYTES_BETWEEN_SYNCS:  # one sync of all would look like a stall
                os.fsync(file.fileno())
                unsynced = 0
        file.flush()
        os.fsync(file.fileno())
    return checksum


def _sync(folder: Path) -> None:
    with contextlib.suppress(OSError):  # which some file systems give for a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
