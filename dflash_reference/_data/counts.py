"""What became of every row."""

import collections
import hashlib
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field

from .._base.errors import InputError

_MOST_COLUMNS = 20


class BadRow(InputError):
    """One row cannot be used. Rows are counted by `reason`, so it holds none of their text."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(f"{reason}: {detail}" if detail else reason)
        self.reason = reason


@dataclass
class Tally:
    """Rows by reason, and the place of the first with each."""

    rows: collections.Counter[str] = field(default_factory=collections.Counter)
    first: dict[str, str] = field(default_factory=dict)

    def add(self, reason: str, place: str) -> None:
        self.rows[reason] += 1
        self.first.setdefault(reason, place)

    def lines(self, verb: str) -> list[str]:
        return [
            f"{count:,} {verb}: {reason} (first: {self.first[reason]})"
            for reason, count in self.rows.most_common()
        ]


class Counts:
    """Each row that is read ends up used or skipped. A used row may also be cut, or changed."""

    def __init__(self, skip_malformed: bool | None = None) -> None:
        """None: the command has no flag for that."""
        self._skip_malformed = skip_malformed
        self.read = self.used = self.samples = self.tokens = self.supervised_tokens = 0
        self.cut, self.changed, self.skipped = Tally(), Tally(), Tally()
        self.unused_columns: set[str] = set()
        # Of what the rows say, so another file name, format or line ending leaves it alone.
        self.digest = hashlib.sha256()

    def refuse(self, error: BadRow, place: str) -> None:
        if not self._skip_malformed:
            hint = (
                "" if self._skip_malformed is None else " (--skip-malformed leaves such rows out)"
            )
            raise InputError(f"{place}: {error}{hint}") from None
        self.skipped.add(error.reason, place)

    def add_unused(self, columns: Iterable[str]) -> None:
        if len(self.unused_columns) < _MOST_COLUMNS:
            self.unused_columns.update(
                name[:40] for name in itertools.islice(columns, _MOST_COLUMNS)
            )

    def summary(self) -> str:
        return (
            f"{self.read:,} rows read, {self.used:,} used, {self.cut.rows.total():,} cut, "
            f"{self.skipped.rows.total():,} skipped; {self.samples:,} samples of {self.tokens:,} "
            f"tokens, {self.supervised_tokens:,} supervised"
        )

    def reasons(self) -> list[str]:
        lines = (
            self.cut.lines("cut") + self.changed.lines("changed") + self.skipped.lines("skipped")
        )
        unused = f"columns that are not used: {sorted(self.unused_columns)}"
        return [*lines, unused] if self.unused_columns else lines
