import runpy
import sys

from tests.harness import ROOT

FOLDER = ROOT / "benchmarks" / "usual_fixes"


def cells_of_first_table(text):
    table = next(part for part in text.split("\n\n") if part.startswith("|"))
    head, _rule, *rows = (line.strip("| ").split(" | ") for line in table.splitlines())
    return {
        (row[0], column): cell
        for row in rows
        for column, cell in zip(head[1:], row[1:], strict=True)
    }


def test_the_docs_table_agrees_with_a_run(monkeypatch, capsys):
    # These cells are the same on every release.
    flags = "--fixes lock flag library --situations first-steps call-compile"
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setattr(sys, "argv", [FOLDER.name, *flags.split()])
    runpy.run_path(str(FOLDER), run_name="__main__")
    found = cells_of_first_table(capsys.readouterr().out)
    page = (ROOT / "docs/library/measurements.md").read_text("utf-8")
    documented = cells_of_first_table(page.partition("## The usual fixes")[2])
    assert len(found) == 6
    assert found.items() <= documented.items()

    fixes, situations = sys.modules["fixes"].FIXES, sys.modules["situations"].SITUATIONS
    labels = {(fix.label, each.label) for fix in fixes.values() for each in situations.values()}
    assert documented.keys() == labels
