"""Lists what a source file imports, for the tests of both packages' layout."""

import ast
import importlib.util

from tests.harness import ROOT


def imports_of(path):
    """Imports inside functions, and those for types only, count too."""
    package = ".".join(path.relative_to(ROOT).parent.parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)
