"""Keeps the drafter that validated best, beside the last."""

import logging
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from .._base.errors import InputError, writing
from .._base.files import UNFINISHED
from .._formats.loading import load_drafter
from .validation import Validator

_log = logging.getLogger(__name__)


class BestDrafter:
    """The folder is the only record, so no crash can leave a score without its weights.

    Each start measures the stored drafter again, since the prompts or the target may have changed.
    """

    def __init__(self, folder: Path, validator: Validator) -> None:
        self._folder, self._length = folder, 0.0
        partial = folder.with_name(folder.name + UNFINISHED)
        # A kill between two renames leaves only the successor, whose card is written last.
        if not folder.exists() and (partial / "README.md").exists():
            with writing(f"the drafter {folder}"):
                partial.rename(folder)
        if folder.exists():
            try:
                stored = load_drafter(folder).drafter
                self._length = validator.decode_with(stored).acceptance_length
            except InputError as error:
                _log.warning("The next validation replaces %s: %s.", folder, error)
            else:
                _log.info("The best drafter so far has acceptance length %.2f", self._length)

    def offer(
        self, length: float, weights: dict[str, Tensor], save: Callable[[Path], None]
    ) -> None:
        """Call `save` with the folder, if these weights beat all before them."""
        if length > self._length and all(weight.isfinite().all() for weight in weights.values()):
            save(self._folder)
            self._length = length
            _log.info("That is the best so far, and is kept in %s", self._folder)
