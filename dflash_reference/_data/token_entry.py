"""A token store as an entry of the cache: a line of JSON, the store's buffers, and its records."""

import collections
import dataclasses
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from .counts import Counts, Tally
from .origins import DatasetCounts, Origins
from .sources import Source
from .token_store import TokenStore


class _FinishedDigest(NamedTuple):
    """Stands in for a hash object, whose state cannot be stored."""

    value: str

    def hexdigest(self) -> str:
        return self.value


def dump_store(samples: TokenStore, source: Source) -> tuple[int, Iterator[bytes | memoryview]]:
    """Return the entry's size and its blocks."""
    buffers = samples.buffers() | samples.origins.buffers()
    views = {name: memoryview(buffer).cast("B") for name, buffer in buffers.items()}
    header = {
        "counts": vars(samples.counts) | {"digest": samples.counts.digest.hexdigest()},
        "datasets": samples.origins.datasets,
        "part_names": source.part_names,
        "warnings": list(source.reader_warnings),
        "buffers": {name: len(view) for name, view in views.items()},
    }
    line = json.dumps(header, default=lambda v: list(v) if isinstance(v, set) else vars(v))
    blocks: list[bytes | memoryview] = [f"{line}\n".encode(), *views.values()]
    return sum(map(len, blocks)) + samples.nbytes, itertools.chain(blocks, samples.records())


def load_store(file: BinaryIO, source: Source, vocab_size: int, folder: Path | None) -> TokenStore:
    """Load an entry and log its warnings, under the names that the same data has now."""
    header = json.loads(file.readline())
    renamed = _renamer(header["part_names"], source.part_names)
    buffers = {name: file.read(size) for name, size in header["buffers"].items()}
    samples = TokenStore((), _load_counts(header["counts"], renamed), vocab_size, folder)
    samples.restore(buffers, file)
    samples.origins = origins = Origins((), source.part_names)
    origins.restore(buffers)
    for stored, name in zip(header["datasets"], source.dataset_names, strict=True):
        origins.datasets.append(dataclasses.replace(DatasetCounts(**stored), name=name))
    source.warn(map(renamed, header["warnings"]))
    return samples


def _load_counts(stored: dict[str, Any], renamed: Callable[[str], str]) -> Counts:
    counts = Counts()
    for name, value in stored.items():
        if isinstance(empty := getattr(counts, name), Tally):
            first = {reason: renamed(place) for reason, place in value["first"].items()}
            value = Tally(collections.Counter(value["rows"]), first)
        elif isinstance(empty, set):
            value = set(value)
        setattr(counts, name, _FinishedDigest(value) if name == "digest" else value)
    return counts


def _renamer(old: Sequence[str], new: Sequence[str]) -> Callable[[str], str]:
    """Make a function that replaces the first file name in a place or a warning."""
    names = dict(zip(reversed(old), reversed(new), strict=True))
    choices = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    pattern = re.compile(rf"(?<!\S)(?:{choices})(?![^\s,:])")
    return lambda text: pattern.sub(lambda name: names[name[0]], text, count=1)
