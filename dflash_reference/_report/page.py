"""Fills the template, and writes the page."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from .._base.errors import writing
from .._base.files import atomic_file
from .._base.metrics import Decoded
from . import charts
from .axes import short
from .example import answer_lengths, typical_example
from .history import History

_Figure = tuple[str, str, str]  # a label, a value and a detail


def write_report(
    path: Path,
    decoded: Decoded,
    *,
    tokenizer: Any,
    facts: Mapping[str, str],
    metrics: Path | None,
    caveat: str | None = None,
    table: Sequence[Sequence[str]] = (),
) -> None:
    """Write the page, with `facts` in its header `caveat` above the figures and `table` below."""
    history = History(metrics)
    page = _templates.get_template("page.html").render(
        decoded=decoded,
        facts=facts,
        caveat=caveat,
        table=table,
        acceptance_figures=list(_acceptance_figures(decoded)),
        positions=charts.by_position(decoded),
        sample=typical_example(decoded, tokenizer),
        training_figures=list(_training_figures(history)),
        curves=charts.of_training(history),
        notes=history.notes,
    )
    with writing(f"the report to {path}"), atomic_file(path) as file:
        # A file's name may hold bytes that are no UTF-8.
        file.write(page.encode(errors="backslashreplace"))


def _acceptance_figures(decoded: Decoded) -> Iterator[_Figure]:
    if not decoded.passes:
        return
    lengths, first = answer_lengths(decoded).values(), decoded.acceptance_by_position[0]
    bound = f"tokens a pass, of at most {decoded.block_size}"
    yield "Acceptance length", f"{decoded.acceptance_length:.2f}", bound
    yield "First draft accepted", f"{first:.0%}", f"of {_count(decoded.passes, 'pass')}"
    if len(lengths) > 1:
        span = f"{min(lengths):.2f}\N{EN DASH}{max(lengths):.2f}"
        yield "Range over prompts", span, "lowest and highest length"
    prompts = _count(len(decoded.answers), "prompt")
    yield "New tokens", f"{decoded.new_tokens:,}", f"in answer to {prompts}"


def _training_figures(history: History) -> Iterator[_Figure]:
    if not history.rows:
        return
    is_unfinished = history.total_steps > history.last_step
    planned = f"of {history.total_steps:,.0f} planned" if is_unfinished else ""
    tokens = f"over {short(history.tokens)} tokens" if history.tokens else ""
    yield "Steps", f"{history.last_step:,}", planned or tokens
    if points := history.curves["loss"].points:
        first, last = points[-1].first, points[-1].last
        steps = f"at step {last:,}" if first == last else f"mean from step {first:,} on"
        yield "Last loss", f"{points[-1].mean:.3f}", steps
    if (rate := history.curves["tokens_per_second"]).points:
        yield "Throughput", short(rate.mean), "tokens per second"
    if history.seconds > 0:
        yield "Time in training", _duration(history.seconds), "over all starts"


def _count(number: int, noun: str) -> str:
    plural = "es" if noun.endswith("s") else "s"
    return f"{number:,} {noun}{plural * (number != 1)}"


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.3g} s"


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters["counted"] = _count
