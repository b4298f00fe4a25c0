"""Tokenized samples, kept in a file so that memory holds only a few numbers for each."""

import array
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import numpy.typing as npt

from .._base.errors import InputError, writing
from .counts import Counts

_BYTES_PER_TOKEN = 5  # its id, and whether it is supervised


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
        self.lengths, self.candidate_counts = array.array("i"), array.array("i")
        # Whether each token id occurs at all, and in an answer.
        self.used_tokens, self.answer_tokens = np.zeros((2, vocab_size), np.bool_)
        with writing(f"the tokenized data to {folder or tempfile.gettempdir()}"):
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            weakref.finalize(self, self._file.raw.close)
            for sample in samples:
                self._add(sample)
            self._file.flush()
        self._ends = np.cumsum(self.lengths, dtype=np.int64)

    def _add(self, sample: Sample) -> None:
        try:
            self.used_tokens[sample.ids] = True
        except IndexError:
            rows = len(self.used_tokens)
            raise InputError(f"the tokenizer gives ids past the {rows} embedding rows") from None
        self.answer_tokens[sample.ids[sample.supervised]] = True
        self.lengths.append(len(sample))
        self.candidate_counts.append(len(sample.anchor_candidates()))
        self._file.write(sample.ids.tobytes() + sample.supervised.tobytes())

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
