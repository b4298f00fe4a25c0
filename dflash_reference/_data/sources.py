"""Find the files and datasets behind paths, globs and hub names, and stream their rows."""

import dataclasses
import functools
import glob
import itertools
import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from .._base.disk_cache import DiskCache, cache_root, hash_code, hash_files, key_of
from .._base.errors import InputError
from .._settings.data import DataSettings
from .._settings.fields import Paths, as_paths
from .._settings.training import TrainConfig
from .counts import BadRow, Counts
from .csv_files import csv_rows
from .files import ReadOptions, Rows, check_encoding, format_of
from .hub import Dataset, Split, is_dataset_folder, open_dataset
from .json_files import json_rows
from .rows import Columns, Conversation, parse_row
from .tables import dataset_rows, parquet_rows

_log = logging.getLogger(__name__)

TRAINING, HELD_OUT = ("train",), ("validation", "test")
_SPLIT_WORDS = ("train training", "validation valid val dev", "test testing eval")
_SPLIT_OF_WORD = {word: words.split()[0] for words in _SPLIT_WORDS for word in words.split()}
_WILDCARD = re.compile(r"[*?[]")
_Part = TypeVar("_Part")


class Source:
    """The files and datasets behind some paths, found once so that every pass reads the same."""

    def __init__(
        self,
        paths: Paths,
        *,
        subset: str | None = None,
        split: str | None = None,
        usual_splits: Sequence[str] = TRAINING,
        columns: Columns | None = None,
        skip_malformed: bool | None = None,
        encoding: str | None = None,
    ) -> None:
        check_encoding(encoding)
        self.name = ", ".join(as_paths(paths))
        self._subset, self._split, self._encoding = subset, Split(split, usual_splits), encoding
        self._columns, self.skip_malformed = columns or Columns(), skip_malformed
        self._warnings: list[str] = []  # logged by the first pass
        self._logged: set[str] = set()
        self.reader_warnings: dict[str, None] = {}  # those that the rows gave rise to
        self.dataset_names = as_paths(paths)
        self._datasets = [self._find(path) for path in self.dataset_names]
        self.cache: DiskCache | None = None  # for what a pass over the rows finds

    @property
    def _parts(self) -> list[Path | Dataset]:
        return list(itertools.chain(*self._datasets))

    @property
    def part_names(self) -> list[str]:
        """What each file or split is called at the start of its rows' places."""
        return [part.name if isinstance(part, Dataset) else str(part) for part in self._parts]

    def hold_out(self, other: "Source") -> bool:
        """Leave out what `other` reads. False if that is everything, and so nothing is left out."""
        theirs = set(map(_identity, other._parts))
        if not (own := [part for part in self._parts if _identity(part) not in theirs]):
            return False
        kept = set(map(_identity, self._keep(self._parts, own, "held out")))
        self._datasets = [[p for p in parts if _identity(p) in kept] for parts in self._datasets]
        if other.name == self.name:  # it would only name the training files
            other._warnings.clear()
        return True

    def reads(self, file: Path) -> bool:
        return _identity(file) in map(_identity, self._parts)

    @property
    def is_repeatable(self) -> bool:
        """Whether the rows can be read twice, which those of a pipe cannot."""
        return all(isinstance(part, Dataset) or os.path.isfile(part) for part in self._parts)

    def read(self, counts: Counts | None = None, *, need_answers: bool) -> Iterator[Conversation]:
        """Stream the conversations. A malformed row raises when it is reached, unless skipped."""
        for _, conversations in self.read_parts(
            counts or Counts(self.skip_malformed), need_answers
        ):
            yield from conversations

    def read_parts(
        self, counts: Counts, need_answers: bool
    ) -> Iterator[tuple[int, Iterator[Conversation]]]:
        """Yield each file's or split's conversations, after the number of its dataset."""
        self.warn()
        for number, parts in enumerate(self._datasets):
            for part in parts:
                yield number, self._read_part(part, counts, need_answers)
        if not counts.read:
            raise InputError(f"{self.name} has no rows")

    def _read_part(
        self, part: Path | Dataset, counts: Counts, need_answers: bool
    ) -> Iterator[Conversation]:
        def warn(warning: str) -> None:
            self.reader_warnings[warning] = None
            self.warn([warning])

        columns = self._columns
        options = ReadOptions(columns.wanted(), columns.main(), self._encoding, warn)
        for place, raw in _rows(part, options):
            counts.read += 1
            try:
                conversation = parse_row(raw, place, columns, need_answers)
            except BadRow as error:
                counts.refuse(error, place)
                continue
            if need_answers and conversation.has_empty_prompt:
                counts.changed.add(
                    "a prompt is empty, and its answer is learned all the same", place
                )
            yield conversation

    def check(self) -> None:
        """Parse every row without tokenizing, so that a bad one shows before anything slow."""
        cache, key = self.cache, self.cache and self.fingerprint
        if not self.is_repeatable or (cache and key and cache.read(key, lambda _: True)):
            return
        for _ in self.read(need_answers=True):
            if self.skip_malformed:
                break
        if cache and key:
            cache.write(key, 0, ())  # the entry only says that these rows have passed

    @functools.cached_property
    def fingerprint(self) -> str | None:
        """The result of `hash_content` when it was first asked for."""
        return self.hash_content()

    def hash_content(self) -> str | None:
        """Hash the bytes, and all that decides how they are read. None if a pass is needed."""
        if not self.is_repeatable:
            return None
        try:
            contents = [list(map(_content_of, parts)) for parts in self._datasets]
        except OSError:  # which reading will explain
            return None
        settings = vars(self._columns), self._encoding, self.skip_malformed
        return key_of(contents, settings, sys.version_info[:2], hash_code("_data/*.py"))

    def warn(self, more: Iterable[str] = ()) -> None:
        """Log the warnings about the choice of files, and these others, unless that was done."""
        for warning in (*self._warnings, *more):
            if warning not in self._logged:
                self._logged.add(warning)
                _log.warning(warning)

    def _find(self, given: str) -> Sequence[Path | Dataset]:
        if not given:
            raise InputError("one of the paths to data is empty")
        path = Path(os.path.expanduser(given))
        if os.path.isdir(path):
            if self._subset or is_dataset_folder(path):
                return open_dataset(str(path), self._subset, self._split)
            if not (files := self._data_files(_files_under(path))):
                raise InputError(f"{path} holds no JSONL, JSON, CSV or Parquet file")
            return self._of_split(given, path, files)
        if os.path.exists(path):
            if self._split.given or self._subset:
                raise InputError(f"{given} is one file, so it has no splits or subsets")
        elif _WILDCARD.search(given):
            return self._matches(given, path)
        elif re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", given) and not format_of(path):
            return open_dataset(given, self._subset, self._split)
        return [path]

    def _matches(self, given: str, pattern: Path) -> list[Path]:
        if self._subset:
            raise InputError(f"{given} is a glob, so it has no subsets")
        found = map(Path, glob.glob(str(pattern), recursive=True))
        if not (matches := sorted({file for path in found for file in _files_under(path)})):
            raise InputError(f"no file matches {given}")
        files = self._data_files(matches) or matches
        root = next(each for each in pattern.parents if not _WILDCARD.search(str(each)))
        return self._of_split(given, root, files) if self._split.given else files

    def _data_files(self, files: list[Path]) -> list[Path]:
        known = self._keep(files, list(filter(format_of, files)), "of no known format")
        distinct = sorted({_identity(file): file for file in reversed(known)}.values())
        return self._keep(known, distinct, "a link to one that is read")

    def _of_split(self, name: str, root: Path, files: list[Path]) -> list[Path]:
        splits = {file: _split_of(file.relative_to(root), self._split.given) for file in files}
        if len(named := set(filter(None, splits.values()))) < 2 and not self._split.given:
            return files
        split = self._split.choose(name, sorted(named))
        return self._keep(files, [f for f in files if splits[f] == split], f"not of split {split}")

    def _keep(self, parts: Sequence[object], kept: list[_Part], why: str) -> list[_Part]:
        """Return `kept`, and note a warning about the files among the other parts."""
        same = set(kept)
        if kept and (rest := [p for p in parts if isinstance(p, Path) and p not in same]):
            self._warnings.append(f"Left out {len(rest)} file(s), such as {rest[0]}: {why}.")
        return kept


def token_cache(config: TrainConfig) -> DiskCache | None:
    """Open the cache of checked and tokenized data, unless it is turned off."""
    folder, budget = cache_root(config.cache_dir) / "tokens", int(config.token_cache_gib * 2**30)
    return DiskCache(folder, budget, "--token-cache-gib", spare=2**28) if budget else None


def sources_of(config: TrainConfig, cache: DiskCache | None = None) -> tuple[Source, Source | None]:
    """Find the rows for training, and those for validation."""
    training, held_out = open_source(config, config.data), None
    if config.validation_data or config.validation_split:
        paths = config.validation_data or config.data
        subset = config.subset if paths == config.data else None
        settings = dataclasses.replace(config, subset=subset, split=config.validation_split)
        held_out = open_source(settings, paths, HELD_OUT)
        if not training.hold_out(held_out):
            if not config.validation_data:
                raise InputError(f"--validation-split {config.validation_split} is all of the data")
            _log.warning("Validation uses the training data, which flatters the drafter.")
    training.cache = cache
    return training, held_out


def open_source(settings: DataSettings, paths: Paths, usual: Sequence[str] = TRAINING) -> Source:
    """Find the rows that a command's settings select. `usual` are the splits to look for."""
    columns = Columns(
        settings.messages_column,
        settings.prompt_column,
        settings.response_column,
        settings.text_column,
    )
    return Source(
        paths,
        subset=settings.subset,
        split=settings.split,
        usual_splits=usual,
        columns=columns,
        skip_malformed=settings.skip_malformed,
        encoding=settings.encoding,
    )


def _rows(part: Path | Dataset, options: ReadOptions) -> Rows:
    if isinstance(part, Dataset):
        return dataset_rows(*part, options)
    readers = {".parquet": parquet_rows, ".csv": csv_rows, ".tsv": csv_rows}
    return readers.get(format_of(part) or "", json_rows)(part, options)


def _content_of(part: Path | Dataset) -> object:
    """Hash a part's bytes. Of a file's name, only the ending decides how they are read."""
    if isinstance(part, Path):
        return format_of(part), part.suffix.lower(), hash_files([part])
    if not (files := [Path(each["filename"]) for each in part.rows.cache_files]):
        raise FileNotFoundError(part.name)  # it is held in memory
    return repr(part.rows.features), len(part.rows), hash_files(files)


def _files_under(path: Path) -> list[Path]:
    """List the files at or below a path, without hidden ones."""
    found = (path / name for name in glob.glob("**", root_dir=path, recursive=True))
    return sorted(file for file in found if not file.is_dir()) if path.is_dir() else [path]


def _identity(part: Path | Dataset) -> str:
    return os.path.realpath(part) if isinstance(part, Path) else part.name


def _split_of(name: Path, wanted: str | None) -> str | None:
    """Find the split that a path names. A folder's name counts before the words in a file's.

    The patterns of `datasets` would train on Test.csv, and on training_data/test.csv.
    """
    for folder in map(str.lower, name.parts[:-1]):
        if split := wanted if folder == (wanted or "").lower() else _SPLIT_OF_WORD.get(folder):
            return split
    if wanted and re.search(rf"(?i)(?<![a-z]){re.escape(wanted)}(?![a-z])", str(name)):
        return wanted
    words = reversed(re.findall(r"[a-z]+", str(name).lower()))
    return next((_SPLIT_OF_WORD[word] for word in words if word in _SPLIT_OF_WORD), None)
