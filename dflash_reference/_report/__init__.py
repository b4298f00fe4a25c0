"""One HTML page about a drafter, which needs no network and no script."""

from .page import write_report

__all__ = ["write_report"]
