"""Parse the lists and objects that a table holds as text."""

import ast
import json
import re

from .counts import BadRow
from .json_files import parse_json

# A string or a closing bracket, with a space where NumPy writes no comma; or what wraps an array.
_TOKEN = re.compile(
    r"""(?P<value>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[]})])(?P<gap>\s+(?=['"[{a]))?"""
    r"""|(?P<nan>\bnan\b)|\barray(?=\()|,\s*dtype=\w+|(?P<open>['"].*)""",
    re.DOTALL,
)


def parse_cell(text: str) -> object:
    """Parse JSON, or the Python and NumPy notation that pandas writes. Else return a `BadRow`."""
    value = parse_json(text)
    if not isinstance(value, BadRow) or re.match(r'[\s[]*{\s*"', text):
        return value
    try:
        return json.loads(json.dumps(ast.literal_eval(_TOKEN.sub(_as_python, text.strip()))))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return value


def _as_python(token: re.Match[str]) -> str:
    if token["value"]:
        return token["value"] + ("," if token["gap"] else "")
    return "None" if token["nan"] else token["open"] or ""
