"""Count the rows that were used, cut, changed or skipped, and why."""

import collections
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from .._base.errors import InputError

_MOST_COLUMNS = 20


class BadRow(InputError):
    """The error for one unusable row. Rows are counted by `reason`, so it quotes no data."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(f"{reason}: {detail}" if detail else reason)
        self.reason = reason


@dataclass
class Tally:
    """Counts of rows by reason, with the place of the first row for each."""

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
    """The counts of one pass. Each row is used or skipped; a used one may be cut or changed."""

    def __init__(self, skip_malformed: bool | None = None) -> None:
        self._skip_malformed = skip_malformed  # None if the command has no such flag
        self.read = self.used = self.samples = self.tokens = self.supervised_tokens = 0
        self.cut, self.changed, self.skipped = Tally(), Tally(), Tally()
        self.unused_columns: set[str] = set()
        # Of what the rows say, so another file name, format or line ending leaves it alone.
        self.digest = hashlib.sha256()

    def refuse(self, error: BadRow, place: str) -> None:
        hint = "" if self._skip_malformed is None else " (--skip-malformed leaves such rows out)"
        if not self._skip_malformed:
            raise InputError(f"{place}: {error}{hint}") from None
        self.skipped.add(error.reason, place)

    def add_unused(self, columns: Sequence[str]) -> None:
        if len(self.unused_columns) < _MOST_COLUMNS:
            self.unused_columns.update(name[:40] for name in columns[:_MOST_COLUMNS])

    def summary(self) -> str:
        return (
            f"{self.read:,} rows read, {self.used:,} used, {self.cut.rows.total():,} cut, "
            f"{self.skipped.rows.total():,} skipped; {self.samples:,} samples of {self.tokens:,} "
            f"tokens, {self.supervised_tokens:,} supervised"
        )

    def reasons(self) -> list[str]:
        lines = self.cut.lines("cut") + self.changed.lines("changed")
        lines += self.skipped.lines("skipped")
        unused = f"columns that are not used: {sorted(self.unused_columns)}"
        return [*lines, unused] if self.unused_columns else lines
