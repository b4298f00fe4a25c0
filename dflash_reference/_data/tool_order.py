"""Restore the order of keys in tool schemas that Arrow stored as structs.

Chat templates print a schema as JSON, so the order is part of the prompt. A struct has one order
for all rows: that of first sight, or with some writers the alphabet's.
"""

from typing import Any

_USUAL_ORDER = (
    *("type", "function", "name", "description", "parameters"),
    *("enum", "items", "properties", "required"),
)


def restore_order(tool: Any) -> Any:
    """Order the required parameters as `required` lists them, and undo an alphabetical order."""
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    if not isinstance(function, dict):
        return tool
    was_sorted = list(function) == sorted(function) and "description" in function
    return _ordered(tool, was_sorted)


def _ordered(schema: Any, was_sorted: bool) -> Any:
    if not isinstance(schema, dict):
        return schema
    keys = [key for key in _USUAL_ORDER if was_sorted and key in schema]
    ordered = dict.fromkeys(keys) | schema
    for key in {"function", "parameters", "items"} & ordered.keys():
        ordered[key] = _ordered(ordered[key], was_sorted)
    if isinstance(properties := schema.get("properties"), dict):
        listed = schema["required"] if isinstance(schema.get("required"), list) else []
        required = [name for name in dict.fromkeys(map(str, listed)) if name in properties]
        names = list(properties)
        if len(required) > 1 or was_sorted:
            names = required + [name for name in names if name not in required]
        ordered["properties"] = {name: _ordered(properties[name], was_sorted) for name in names}
    return ordered
