"""The direction of imports that the architecture page describes."""

import sys

import pytest

from tests.harness import ROOT
from tests.imports import imports_of

LIBRARY = "torch_threadsafe_compile"


def test_the_stress_suite_needs_no_more_in_a_clone():
    """pytest loads our conftest there, whatever it is asked to run."""
    packages = {name.partition(".")[0] for name in imports_of(ROOT / "tests/conftest.py")}
    assert packages - sys.stdlib_module_names == {"pytest", "torch"}


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        (LIBRARY, ["dflash_reference.", "tests."]),
        (f"{LIBRARY}/_mechanisms", ["torch.", f"{LIBRARY}._patches.", f"{LIBRARY}._proof."]),
        (f"{LIBRARY}/_patches", ["torch.", f"{LIBRARY}._registry.", f"{LIBRARY}._proof."]),
        (f"{LIBRARY}/_proof", ["pytest."]),
        ("dflash_reference", [f"{LIBRARY}._", "tests."]),
        ("examples", [f"{LIBRARY}._", "tests."]),
    ],
)
def test_imports_go_one_way(folder, forbidden):
    found = {
        (path.name, name) for path in (ROOT / folder).rglob("*.py") for name in imports_of(path)
    }
    assert found
    assert [entry for entry in found if f"{entry[1]}.".startswith(tuple(forbidden))] == []
