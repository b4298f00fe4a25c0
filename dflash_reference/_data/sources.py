"""Where rows come from: files, folders, globs, and datasets that the `datasets` library opens."""

import glob
import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .._config import Paths, TrainConfig, as_paths
from .._errors import InputError, one_line
from .counts import BadRow, Counts
from .files import Rows, format_of, read_file, table_rows
from .rows import Columns, Conversation, parse_row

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
        self._parts = [part for path in as_paths(paths) for part in self._find(path)]

    @property
    def is_repeatable(self) -> bool:
        """A pipe can be read only once."""
        return all(isinstance(part, _Dataset) or os.path.isfile(part) for part in self._parts)

    def read(self, counts: Counts | None = None, *, need_answers: bool) -> Iterator[Conversation]:
        """Stream the conversations. A malformed row raises when it is reached, unless skipped."""
        counts = counts or Counts(self.skip_malformed)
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
        for part in self._parts:
            yield from read_file(part) if isinstance(part, Path) else table_rows(*part)

    def _find(self, given: str) -> Sequence[Path | _Dataset]:
        path = Path(os.path.expanduser(given))
        if os.path.isdir(path):
            if self._subset or _is_dataset_folder(path):
                return [self._open_dataset(str(path))]
            return self._files_of_split(path)
        if not os.path.exists(path) and re.search(r"[*?[]", given):
            matches = sorted(filter(os.path.isfile, glob.glob(str(path), recursive=True)))
            if not matches:
                raise InputError(f"no file matches {given}")
            return _data_files(list(map(Path, matches))) or list(map(Path, matches))
        is_hub_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", given) and not format_of(path)
        if is_hub_name and not os.path.exists(path):
            return [self._open_dataset(given)]
        if os.path.exists(path) and (self._split or self._subset):
            raise InputError(f"{given} is one file, so it has no splits or subsets")
        return [path]

    def _files_of_split(self, folder: Path) -> list[Path]:
        names = sorted(glob.glob("**", root_dir=folder, recursive=True))  # without hidden ones
        files = _data_files([folder / name for name in names if not (folder / name).is_dir()])
        if not files:
            raise InputError(f"cannot read {folder}: it holds no JSONL, JSON, CSV or Parquet file")
        splits = {file: _split_of(file.relative_to(folder), self._split) for file in files}
        named = {split for split in splits.values() if split}
        if not self._split and len(named) < 2:
            return files
        split = self._choose_split(str(folder), sorted(named))
        _report_left_out([file for file in files if splits[file] != split], f"not of split {split}")
        return [file for file in files if splits[file] == split]

    def _open_dataset(self, name: str) -> _Dataset:
        """It is downloaded and converted once, and then read from the library's cache on disk."""
        import datasets

        try:
            if _is_saved_dataset(Path(name)):
                whole = datasets.load_from_disk(name)
            else:
                whole = datasets.load_dataset(name, self._subset)
        except Exception as error:  # it raises all kinds, for the network and for the files
            what = "the dataset in" if os.path.isdir(name) else "a file or hub dataset named"
            cause = one_line(error.__cause__ or error)
            raise InputError(f"cannot read {what} {name}: {cause}") from error
        if not isinstance(whole, dict):
            return _Dataset(name, whole.with_format(None))
        split = self._choose_split(name, list(whole))
        return _Dataset(f"{name}, split {split}", whole[split].with_format(None))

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


def training_source(config: TrainConfig) -> Source:
    return _source(config, config.data, config.split, TRAINING)


def held_out_source(config: TrainConfig) -> Source | None:
    if not config.validation_data and not config.validation_split:
        return None
    return _source(config, config.validation_data or config.data, config.validation_split, HELD_OUT)


def _source(config: TrainConfig, paths: Paths, split: str | None, usual: Sequence[str]) -> Source:
    names = config.messages_column, config.prompt_column, config.response_column, config.text_column
    return Source(
        paths,
        subset=config.subset if paths == config.data else None,
        split=split,
        usual_splits=usual,
        columns=Columns(*names),
        skip_malformed=config.skip_malformed,
    )


def _is_saved_dataset(folder: Path) -> bool:
    has_state = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return has_state or (folder / "dataset_dict.json").is_file()


def _is_dataset_folder(folder: Path) -> bool:
    """One with a card that lays out its files, as on the hub, or one from `save_to_disk`."""
    card = folder / "README.md"
    lays_out = card.is_file() and re.search(rb"(?m)^configs:", card.read_bytes())
    return bool(lays_out) or _is_saved_dataset(folder)


def _split_of(name: Path, wanted: str | None) -> str | None:
    if wanted and re.search(rf"(?i)(?<![a-z]){re.escape(wanted)}(?![a-z])", str(name)):
        return wanted
    words = reversed(re.findall(r"[a-z]+", str(name).lower()))
    return next((_SPLIT_OF_WORD[word] for word in words if word in _SPLIT_OF_WORD), None)


def _data_files(files: list[Path]) -> list[Path]:
    if chosen := list(filter(format_of, files)):
        _report_left_out([file for file in files if not format_of(file)], "of no known format")
    return chosen


def _report_left_out(files: list[Path], why: str) -> None:
    if files:
        _log.warning("Left out %d file(s) %s, such as %s.", len(files), why, files[0])
