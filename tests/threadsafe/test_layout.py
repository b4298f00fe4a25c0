"""The direction of imports that the architecture page describes."""

import ast
import importlib.util
import sys

import pytest

from tests.harness import ROOT

LIBRARY = "torch_threadsafe_compile"


def imports_of(path):
    package = ".".join(path.relative_to(ROOT).parent.parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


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
