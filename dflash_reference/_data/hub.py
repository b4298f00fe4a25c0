"""Open one split of a dataset with the `datasets` library, from the hub or from a folder."""

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .._base.errors import InputError
from .files import format_of
from .tables import reading


class Dataset(NamedTuple):
    name: str
    rows: Any


class Split(NamedTuple):
    """The split that is asked for."""

    given: str | None
    usual: Sequence[str]  # to look for if none is given

    def choose(self, name: str, present: list[str]) -> str:
        if not self.given and len(present) == 1:
            return present[0]
        wanted = [self.given] if self.given else self.usual
        if split := next((each for each in wanted if each in present), None):
            return split
        flags = "--split or --validation-split"
        raise InputError(f"{name} has no split {wanted[0]!r}: choose from {present} with {flags}")


def is_dataset_folder(folder: Path) -> bool:
    """Tell whether `save_to_disk` wrote a folder, or a card lists its files as on the hub."""
    card = folder / "README.md"
    has_card = card.is_file() and bool(re.search(rb"(?m)^configs:", card.read_bytes()))
    return has_card or _is_saved(folder)


def open_dataset(name: str, subset: str | None, split: Split) -> Sequence[Path | Dataset]:
    """Open a split. Local files are returned as paths, to be read with no guess at types."""
    import datasets

    is_local = os.path.isdir(name)
    with reading(f"{'the dataset in' if is_local else 'a file or hub dataset named'} {name}"):
        if _is_saved(Path(name)):
            return [_saved_split(name, datasets.load_from_disk(name), subset, split)]
        builder = _builder(name, subset, split)
        chosen = split.choose(
            name, list(map(str, builder.config.data_files or builder.info.splits))
        )
        if builder.config.data_files:  # which a builder that reads only the cache lacks
            files = builder.config.data_files[chosen]
            if is_local and all(format_of(Path(file)) for file in files):
                return list(map(Path, files))
            # Otherwise every split is downloaded, even by load_dataset(split=...).
            builder.config.data_files = datasets.data_files.DataFilesDict({chosen: files})
        builder.download_and_prepare(verification_mode="no_checks")
        return [Dataset(f"{name}, split {chosen}", builder.as_dataset(chosen))]


def _builder(name: str, subset: str | None, split: Split) -> Any:
    """Return a builder for the usual cache if the whole dataset is there, else for the split's own.

    In the usual cache, one split would pass for the whole dataset with other programs.
    """
    import datasets

    with contextlib.suppress(ConnectionError, ValueError):  # offline, and not in that cache
        if os.path.isdir((whole := datasets.load_dataset_builder(name, subset)).cache_dir):
            return whole
    folder = Path(
        datasets.config.HF_DATASETS_CACHE, "single_splits", split.given or "-".join(split.usual)
    )
    return datasets.load_dataset_builder(name, subset, cache_dir=str(folder))


def _saved_split(name: str, whole: Any, subset: str | None, split: Split) -> Dataset:
    if subset or (split.given and not isinstance(whole, dict)):
        raise InputError(f"{name} has no {'subsets' if subset else 'splits'}")
    if not isinstance(whole, dict):
        return Dataset(name, whole)
    chosen = split.choose(name, list(whole))
    return Dataset(f"{name}, split {chosen}", whole[chosen])


def _is_saved(folder: Path) -> bool:
    has_state = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return has_state or (folder / "dataset_dict.json").is_file()
