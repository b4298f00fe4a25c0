"""A pytest plugin that sums up the stress suite, and does nothing in any other run.

A conftest would not do: the process that prints for pytest-xdist collects no tests.
"""

from typing import Any

import pytest

from .._proof.verdict import Verdict, table

PROPERTY = "torch_threadsafe_compile_race"


def _row(report: object) -> Any:
    is_call = getattr(report, "when", None) == "call"
    return dict(getattr(report, "user_properties", ())).get(PROPERTY) if is_call else None


@pytest.hookimpl(tryfirst=True)
def pytest_report_teststatus(report: pytest.TestReport) -> tuple[str, str, str] | None:
    if report.skipped and _row(report):
        return Verdict.FIXED_IN_TORCH.value, "-", Verdict.FIXED_IN_TORCH.upper()
    return None


def pytest_terminal_summary(terminalreporter: Any) -> None:
    reports = [report for group in terminalreporter.stats.values() for report in group]
    if rows := sorted(filter(None, map(_row, reports))):
        terminalreporter.section("races")
        terminalreporter.line(table(rows))
