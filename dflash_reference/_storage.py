"""Files and folders that are whole or absent, even after a power cut."""

import contextlib
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ._runtime.pulse import beat

UNFINISHED = ".partial"
_DTYPE_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
_BYTES_BETWEEN_SYNCS = 2**30


class HostTensor(NamedTuple):
    shape: Sequence[int]
    pieces: Sequence[Tensor]  # of its flattened values, in order


@contextlib.contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Give a folder to fill, which then takes the place of `folder`."""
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
    """As `new_folder`, but among a user's own files: it removes nothing that was there."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(UNFINISHED, dir=folder.parent) as scratch:
        partial = Path(scratch, folder.name)  # the scratch folder itself is for its owner alone
        partial.mkdir()
        yield partial
        _sync(partial)
        partial.rename(folder)  # fails if a file has appeared there meanwhile
    _sync(folder.parent)


def remove_folder(folder: Path) -> None:
    """Rename it first, so that half of it is never taken for the whole."""
    aside = folder.with_name(f"{folder.name}.old{UNFINISHED}")
    shutil.rmtree(aside, ignore_errors=True)
    with contextlib.suppress(FileNotFoundError):
        folder.rename(aside)
        shutil.rmtree(aside, ignore_errors=True)


def write_json(path: Path, document: object) -> None:
    _write(path, [json.dumps(document, indent=2).encode() + b"\n"])


def write_text(path: Path, text: str) -> None:
    _write(path, [text.encode(errors="surrogateescape")])  # it may quote a path that is not UTF-8


def write_safetensors(path: Path, tensors: Mapping[str, HostTensor]) -> int:
    """Return the file's CRC-32.

    The library's writer needs each tensor in one piece, and some of its releases copy them all, and
    hold the interpreter's lock until the file is written.
    """
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, (shape, pieces) in tensors.items():
        start, end = end, end + sum(piece.nbytes for piece in pieces)
        dtype = _DTYPE_NAMES[pieces[0].dtype]
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    body = [
        piece.view(torch.uint8).numpy().data for each in tensors.values() for piece in each.pieces
    ]
    return _write(path, [len(text).to_bytes(8, "little"), text, *body])


def crc32_of(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _write(path: Path, blocks: Iterable[bytes | memoryview]) -> int:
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
