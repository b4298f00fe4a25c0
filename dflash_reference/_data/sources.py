"""Where rows come from: files, folders, globs, and datasets that the `datasets` library opens."""

import collections
import contextlib
import dataclasses
import glob
import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .._base.errors import InputError, one_line
from .._settings.data import DataSettings
from .._settings.fields import Paths, as_paths
from .._settings.training import TrainConfig
from .counts import BadRow, Counts
from .files import Rows, format_of, read_text_file
from .rows import Columns, Conversation, parse_row
from .tables import dataset_rows, parquet_rows

_log = logging.getLogger(__name__)

TRAINING, HELD_OUT = ("train",), ("validation", "test")
_SPLIT_OF_WORD = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval"], "test"),
}


class _Dataset(NamedTuple):
    name: str
    rows: Any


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
    ) -> None:
        self.name = ", ".join(as_paths(paths))
        self._subset, self._split, self._usual_splits = subset, split, usual_splits
        self._columns, self.skip_malformed = columns or Columns(), skip_malformed
        self._left_out: dict[Path, str] = {}  # and why
        self._parts = [part for path in as_paths(paths) for part in self._find(path)]

    def hold_out(self, other: "Source") -> bool:
        """Leave out what `other` reads. False if that is everything, and so nothing is left out."""
        theirs = set(map(_identity, other._parts))
        if not (own := [part for part in self._parts if _identity(part) not in theirs]):
            return False
        self._leave_out([each for each in self._parts if isinstance(each, Path)], own, "held out")
        self._parts = own
        if other.name == self.name:  # it would only name the training files
            other._left_out.clear()
        return True

    def reads(self, file: Path) -> bool:
        return _identity(file) in map(_identity, self._parts)

    def _report_left_out(self) -> None:
        for why, count in collections.Counter(self._left_out.values()).items():
            first = next(file for file in self._left_out if self._left_out[file] == why)
            _log.warning("Left out %d file(s), such as %s: %s.", count, first, why)
        self._left_out.clear()

    @property
    def is_repeatable(self) -> bool:
        """A pipe can be read only once."""
        return all(isinstance(part, _Dataset) or os.path.isfile(part) for part in self._parts)

    def read(self, counts: Counts | None = None, *, need_answers: bool) -> Iterator[Conversation]:
        """Stream the conversations. A malformed row raises when it is reached, unless skipped."""
        counts = counts or Counts(self.skip_malformed)
        self._report_left_out()
        for place, raw in self._rows():
            counts.read += 1
            try:
                yield parse_row(raw, place, self._columns, need_answers)
            except BadRow as error:
                counts.refuse(error, place)
        if not counts.read:
            raise InputError(f"{self.name} has no rows")

    def check(self) -> None:
        """One quick pass with no tokenizer, so that a bad row shows before anything slow."""
        if self.is_repeatable:
            for _ in self.read(need_answers=True):
                if self.skip_malformed:
                    return

    def _rows(self) -> Rows:
        wanted = self._columns.wanted()
        for part in self._parts:
            if isinstance(part, _Dataset):
                yield from dataset_rows(*part, wanted)
            elif format_of(part) == ".parquet":
                yield from parquet_rows(part, wanted)
            else:
                yield from read_text_file(part)

    def _find(self, given: str) -> Sequence[Path | _Dataset]:
        if not given:
            raise InputError("one of the paths to data is empty")
        path = Path(os.path.expanduser(given))
        if os.path.isdir(path):
            if _is_saved_dataset(path):
                return [self._open_saved(str(path))]
            if self._subset or _has_card(path):
                return self._open_dataset(str(path))
            if not (files := self._data_files(_files_under(path))):
                raise InputError(
                    f"cannot read {path}: it holds no JSONL, JSON, CSV or Parquet file"
                )
            return self._of_split(given, path, files)
        if not os.path.exists(path) and re.search(r"[*?[]", given):
            return self._matches(given, path)
        is_hub_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", given) and not format_of(path)
        if is_hub_name and not os.path.exists(path):
            return self._open_dataset(given)
        if os.path.exists(path) and (self._split or self._subset):
            raise InputError(f"{given} is one file, so it has no splits or subsets")
        return [path]

    def _matches(self, given: str, pattern: Path) -> list[Path]:
        if self._subset:
            raise InputError(f"{given} is a glob, so it has no subsets")
        found = map(Path, glob.glob(str(pattern), recursive=True))
        if not (matches := sorted({file for path in found for file in _files_under(path)})):
            raise InputError(f"no file matches {given}")
        files = self._data_files(matches) or matches
        root = next(each for each in pattern.parents if not re.search(r"[*?[]", str(each)))
        return self._of_split(given, root, files) if self._split else files

    def _data_files(self, files: list[Path]) -> list[Path]:
        if known := list(filter(format_of, files)):
            self._leave_out(files, known, "of no known format")
        distinct = sorted({_identity(file): file for file in reversed(known)}.values())
        self._leave_out(known, distinct, "a link to one that is read")
        return distinct

    def _of_split(self, name: str, root: Path, files: list[Path]) -> list[Path]:
        splits = {file: _split_of(file.relative_to(root), self._split) for file in files}
        named = {split for split in splits.values() if split}
        if not self._split and len(named) < 2:
            return files
        split = self._choose_split(name, sorted(named))
        chosen = [file for file in files if splits[file] == split]
        self._leave_out(files, chosen, f"not of split {split}")
        return chosen

    def _leave_out(self, files: list[Path], kept: Sequence[Path | _Dataset], why: str) -> None:
        kept_files = {each for each in kept if isinstance(each, Path)}
        self._left_out |= {file: why for file in files if file not in kept_files}

    def _open_saved(self, folder: str) -> _Dataset:
        with _opening(folder) as datasets:
            whole = datasets.load_from_disk(folder)
        if self._subset or (self._split and not isinstance(whole, dict)):
            raise InputError(
                f"the dataset in {folder} has no {'subsets' if self._subset else 'splits'}"
            )
        return self._split_in(folder, whole) if isinstance(whole, dict) else _Dataset(folder, whole)

    def _open_dataset(self, name: str) -> Sequence[Path | _Dataset]:
        """Local files are read as any others, with their line numbers and no guess at types.

        The rest is downloaded and converted once, and then read from the library's cache.
        """
        if os.path.isdir(name):
            with _opening(name) as datasets:
                splits = datasets.load_dataset_builder(name, self._subset).config.data_files
            files = list(map(Path, splits[self._choose_split(name, list(map(str, splits)))]))
            if all(map(format_of, files)):
                return files
        with _opening(name) as datasets:
            whole = datasets.load_dataset(name, self._subset)
        return [self._split_in(name, whole)]

    def _split_in(self, name: str, splits: dict[str, Any]) -> _Dataset:
        split = self._choose_split(name, list(splits))
        return _Dataset(f"{name}, split {split}", splits[split])

    def _choose_split(self, name: str, present: list[str]) -> str:
        if not self._split and len(present) == 1:
            return present[0]
        wanted = [self._split] if self._split else self._usual_splits
        for split in wanted:
            if split in present:
                return split
        raise InputError(
            f"{name} has no split {wanted[0]!r}: choose from {present} with --split or "
            "--validation-split"
        )


def sources_of(config: TrainConfig) -> tuple[Source, Source | None]:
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
    )


def _is_saved_dataset(folder: Path) -> bool:
    has_state = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return has_state or (folder / "dataset_dict.json").is_file()


def _has_card(folder: Path) -> bool:
    """One that lays out its files, as on the hub."""
    card = folder / "README.md"
    return card.is_file() and bool(re.search(rb"(?m)^configs:", card.read_bytes()))


@contextlib.contextmanager
def _opening(name: str) -> Iterator[Any]:
    import datasets

    try:
        yield datasets
    except Exception as error:  # it raises all kinds, for the network and for the files
        what = "the dataset in" if os.path.isdir(name) else "a file or hub dataset named"
        raise InputError(
            f"cannot read {what} {name}: {one_line(error.__cause__ or error)}"
        ) from error


def _files_under(path: Path) -> list[Path]:
    """Without hidden ones."""
    if not path.is_dir():
        return [path]
    found = (path / name for name in glob.glob("**", root_dir=path, recursive=True))
    return sorted(file for file in found if not file.is_dir())


def _identity(part: Path | _Dataset) -> str:
    return os.path.realpath(part) if isinstance(part, Path) else part.name


def _split_of(name: Path, wanted: str | None) -> str | None:
    """A folder that is named for a split counts before the words in a file's name."""
    names = {**_SPLIT_OF_WORD, **({wanted.lower(): wanted} if wanted else {})}
    for folder in name.parts[:-1]:
        if split := names.get(folder.lower()):
            return split
    if wanted and re.search(rf"(?i)(?<![a-z]){re.escape(wanted)}(?![a-z])", str(name)):
        return wanted
    words = reversed(re.findall(r"[a-z]+", str(name).lower()))
    return next((_SPLIT_OF_WORD[word] for word in words if word in _SPLIT_OF_WORD), None)
