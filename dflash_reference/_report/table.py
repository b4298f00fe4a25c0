"""An evaluation by drafter and group, as the cells of a table."""

from .._base.metrics import Evaluation, with_error


def evaluation_table(result: Evaluation) -> list[list[str]]:
    """Return a header and the rows, without empty columns. One row alone needs no table."""
    if not (result.groups or result.compared):
        return []
    drafters = result, *result.compared
    parts = [(name, each.groups[name]) for name in result.groups for each in drafters]
    parts += [("all" if result.groups else "", each) for each in drafters]
    rows = [
        {
            "group": name,
            "drafter": part.drafter if result.compared else "",
            "prompts": str(part.prompts),
            "acceptance length": with_error(part.acceptance_length, part.standard_error),
            "difference": with_error(part.difference, part.difference_error, sign="+"),
            "speed-up": with_error(part.speedup),
            "identical": with_error(part.identical),
        }
        for name, part in parts
    ]
    header = [column for column in rows[0] if any(row[column] for row in rows)]
    return [header, *([row[column] for column in header] for row in rows)]


def as_text(table: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
