"""Tokenized samples, kept in a file so that memory holds only a few numbers for each."""

import array
import contextlib
import hashlib
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import numpy.typing as npt

from .._base.disk_cache import READ_BYTES
from .._base.errors import InputError, writing
from .counts import Counts
from .origins import Origins

_BYTES_PER_TOKEN = 5  # its id, and whether it is supervised
_DIGEST_BYTES = 16


@dataclass(frozen=True)
class Sample:
    ids: npt.NDArray[np.int32]
    supervised: npt.NDArray[np.bool_]

    def __len__(self) -> int:
        return len(self.ids)

    def anchor_candidates(self) -> npt.NDArray[np.intp]:
        """Return the positions of supervised tokens that another one follows."""
        return np.flatnonzero(self.supervised[:-1] & self.supervised[1:])


class TokenStore:
    """Holds samples in a file that goes when the process does. `_lock` guards its position."""

    def __init__(
        self, samples: Iterable[Sample], counts: Counts, vocab_size: int, folder: Path | None
    ) -> None:
        self._lock, self.counts = threading.Lock(), counts
        self.origins, self._folder = Origins(), folder
        self.lengths, self.candidate_counts = array.array("i"), array.array("i")
        self._digests = bytearray()
        # Whether each token id occurs at all, and in an answer.
        self.used_tokens, self.answer_tokens = np.zeros((2, vocab_size), np.bool_)
        with self._writing():
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            weakref.finalize(self, self._file.raw.close)
            for sample in samples:
                self._add(sample)
            self._file.flush()
        self._ends = np.cumsum(self.lengths, dtype=np.int64)

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        return writing(f"the tokenized data to {self._folder or tempfile.gettempdir()}")

    def _add(self, sample: Sample) -> None:
        try:
            self.used_tokens[sample.ids] = True
        except IndexError:
            rows = len(self.used_tokens)
            raise InputError(f"the tokenizer gives ids past the {rows} embedding rows") from None
        self.answer_tokens[sample.ids[sample.supervised]] = True
        self.lengths.append(len(sample))
        self.candidate_counts.append(len(sample.anchor_candidates()))
        self._digests += hashlib.sha256(ids := sample.ids.tobytes()).digest()[:_DIGEST_BYTES]
        self._file.write(ids + sample.supervised.tobytes())

    def digest_of(self, index: int) -> int:
        """Return a hash of a sample's ids, which is the same in any store."""
        return int.from_bytes(self._digests[_DIGEST_BYTES * index : _DIGEST_BYTES * (index + 1)])

    @property
    def nbytes(self) -> int:
        """The size of the samples' file."""
        return _BYTES_PER_TOKEN * sum(self.lengths)

    def buffers(self) -> dict[str, Any]:
        """Return what memory holds of the samples. With `records`, `restore` needs no more."""
        names = ("lengths", "candidate_counts", "_digests", "used_tokens", "answer_tokens")
        return {name: getattr(self, name) for name in names}

    def records(self) -> Iterator[bytes]:
        for start in range(0, self.nbytes, READ_BYTES):
            with self._lock:
                self._file.seek(start)
                block = self._file.read(READ_BYTES)
            yield block

    def restore(self, buffers: Mapping[str, bytes], records: BinaryIO) -> None:
        """Fill an empty store. It copies the records, so their file may be evicted later."""
        self.lengths.frombytes(buffers["lengths"])
        self.candidate_counts.frombytes(buffers["candidate_counts"])
        self._digests += buffers["_digests"]
        self.used_tokens |= np.frombuffer(buffers["used_tokens"], np.bool_)
        self.answer_tokens |= np.frombuffer(buffers["answer_tokens"], np.bool_)
        self._ends, size = np.cumsum(self.lengths, dtype=np.int64), self.nbytes
        for start in range(0, size, READ_BYTES):
            block = records.read(min(READ_BYTES, size - start))
            with self._writing():
                self._file.write(block)
                self._file.flush()

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[Sample]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Sample:
        length = self.lengths[index]
        with self._lock:
            self._file.seek(_BYTES_PER_TOKEN * (self._ends[index] - length))
            record = self._file.read(_BYTES_PER_TOKEN * length)
        ids = np.frombuffer(record, np.int32, length)
        return Sample(ids, np.frombuffer(record[-length:], np.bool_))
