"""What came of a race, in the words that the doctor and the stress suite share. No torch here."""

import enum
import textwrap
from collections.abc import Iterable, Sequence

OK = "ok"
_NAME_WIDTH = 35
_STOCK_WIDTH = 44


class CannotTry(Exception):
    """No race would prove anything here."""


class Verdict(enum.StrEnum):
    FIXED_BY_LIBRARY = "fixed by the library"
    FIXED_IN_TORCH = "fixed in this torch"
    REMAINS = "remains"
    INCONCLUSIVE = "inconclusive"  # it fails on both sides, in ways that the race is not about


def table(rows: Iterable[Sequence[str]]) -> str:
    """Each row is a race's name, and the summaries of its two trials."""
    lines = [_line("RACE", "STOCK TORCH", "WITH THE LIBRARY")]
    for name, stock, library in rows:
        if library != OK:
            lines.append(_line(name, stock, f"FAULT: {library}"))
        else:
            lines.append(
                _line(name, f"{OK}: {Verdict.FIXED_IN_TORCH}" if stock == OK else stock, OK)
            )
    return "\n".join(lines)


def _line(name: str, stock: str, library: str) -> str:
    stock = textwrap.shorten(stock, _STOCK_WIDTH, placeholder=" ...")
    return f"{name:<{_NAME_WIDTH}}  {stock:<{_STOCK_WIDTH}}  {library}"
