"""What became of every row, and how fast."""

import logging
from dataclasses import dataclass
from pathlib import Path

from .._data.counts import Counts, Tally
from .journal import Entry

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Regeneration:
    """The result of `regenerate`, which `str()` summarizes. `rows` sums the next five counts.

    With `answers`, a row that has a prompt counts once for each.
    """

    out: Path
    rows: int
    rewritten: int  # in this run or an earlier one
    copied: int  # with no answer to rewrite
    malformed: int
    refused: int
    remaining: int  # another run may answer these
    reasons: tuple[str, ...]
    refused_all_tools: bool  # rows with tools were refused, and none is rewritten
    new_rows: int  # rewritten in this run
    new_tokens: int | None  # None if the server did not count them
    seconds: float  # of answering, without reading and loading

    def __str__(self) -> str:
        lines = [
            f"{self.rows:,} rows: {self.rewritten:,} rewritten, {self.copied:,} copied, "
            f"{self.malformed:,} malformed, {self.refused:,} refused, {self.remaining:,} remain",
            *(f"  {reason}" for reason in self.reasons),
        ]
        if self.new_rows and self.seconds:
            tokens = "the server does not count tokens"
            if (count := self.new_tokens) is not None:
                tokens = f"{count:,} tokens, {count / self.seconds:,.0f} tokens/s"
            lines.append(
                f"This run: {self.new_rows:,} rows in {self.seconds:,.1f} s, "
                f"{3600 * self.new_rows / self.seconds:,.0f} rows an hour; {tokens}"
            )
        return "\n".join(lines)


class RowTally:
    def __init__(self, skip_malformed: bool) -> None:
        self.counts = Counts(skip_malformed)
        self.rewritten = self.new_rows = 0
        self.further_variants = 0  # beyond each row's first
        self.new_tokens: int | None = 0
        self._copied, self._refused, self._failed = Tally(), Tally(), Tally()
        self._refused_tools = self._rewrote_tools = False

    @property
    def total(self) -> int:
        return self.counts.read + self.further_variants

    @property
    def settled(self) -> int:
        """The number of rows that this run is done with."""
        others = self._copied, self._refused, self._failed, self.counts.skipped
        return self.rewritten + sum(tally.rows.total() for tally in others)

    def add(self, entry: Entry, place: str) -> None:
        self.rewritten += entry.answers > 0
        self._rewrote_tools |= entry.answers > 0 and "tools" in entry.output
        if not entry.answers:
            is_text = "text" in entry.output
            self._copied.add("plain text" if is_text else "no turn can be rewritten", place)
        for change in entry.changes:
            self.counts.changed.add(change, place)

    def add_tokens(self, tokens: int | None) -> None:
        is_known = tokens is not None and self.new_tokens is not None
        self.new_tokens = (self.new_tokens or 0) + (tokens or 0) if is_known else None

    def refuse(self, reason: str, place: str, has_tools: bool) -> None:
        self._refused_tools |= has_tools
        if reason not in self._refused.rows:
            _log.warning("Leaving out %s, and any like it: %s.", place, reason)
        self._refused.add(reason, place)

    def fail(self, reason: str, place: str) -> None:
        _log.warning("Giving up on %s for now: %s.", place, reason)
        self._failed.add(reason, place)

    def result(self, out: Path, seconds: float) -> Regeneration:
        counts = self.counts
        tallies = {"copied": self._copied, "refused": self._refused, "failed": self._failed}
        reasons = [line for verb, tally in tallies.items() for line in tally.lines(verb)]
        return Regeneration(
            out=out,
            rows=self.total,
            rewritten=self.rewritten,
            copied=self._copied.rows.total(),
            malformed=counts.skipped.rows.total(),
            refused=self._refused.rows.total(),
            remaining=self.total - self.settled + self._failed.rows.total(),
            reasons=(*reasons, *counts.reasons()),
            refused_all_tools=self._refused_tools and not self._rewrote_tools,
            new_rows=self.new_rows,
            new_tokens=self.new_tokens,
            seconds=seconds,
        )
