"""`eval`: compare speculative and plain decoding."""

import collections
import dataclasses
import itertools
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, MISSING, dataclass
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from .._base.errors import InputError
from .._base.metrics import Evaluation, describe_method, with_error
from .._data.counts import Counts
from .._data.rows import Conversation
from .._data.sources import HELD_OUT, open_source
from .._report.table import as_text, evaluation_table
from .._settings.data import DataSettings
from .._settings.decoding import SamplingSettings, SpeculationSettings
from .._settings.fields import Paths, as_paths, setting, setting_of
from .flags import JsonFlag, command, flags_of, takes

if TYPE_CHECKING:
    from .._decoding.compare import Trial
    from .._decoding.speculator import Speculator

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvalConfig(DataSettings, SpeculationSettings):
    data: Paths = setting(MISSING, "held-out prompts")
    _: KW_ONLY
    split: str | None = setting_of(DataSettings, "split", shown="validation or test")
    compare: Paths | None = setting(None, "more drafters, to measure on the same prompts")
    baseline: bool = setting(True, "decode plainly too, for the speed-up and to check the output")
    limit: int | None = setting(None, "use the first N rows only", minimum=1)
    limit_per_group: int | None = setting(None, "use the first N rows of each group", minimum=1)
    group_by: Literal["category", "file"] = setting(
        "category", "what to report by; rows without a category go by their file"
    )
    max_new_tokens: int = setting_of(SamplingSettings, "max_new_tokens", 64, minimum=2)
    seed: int | None = setting_of(SamplingSettings, "seed", 0)
    report: str | Path | None = setting(None, "write an HTML report there", metavar="FILE")
    on_prompt: Callable[[int, int], None] | None = None


@takes(EvalConfig)
def evaluate(config: EvalConfig) -> Evaluation:
    """Decode the first `limit` prompts of `data` with and without the drafter, and compare.

    `on_prompt` gets the number of prompts done, and their total. `report` is an HTML file to write.
    The figures of the drafters in `compare` are in the result's `compared`.
    """
    page = None if config.report is None else _report_path(config.report)
    groups, conversations = zip(*_read_rows(config), strict=True)

    from .._decoding.compare import decoded_of, run_trials, turns_of
    from .._decoding.mismatch import explain_mismatch
    from .._decoding.speculator import load_speculators
    from .reports import write_eval_report

    names = [os.fspath(config.drafter), *as_paths(config.compare or ())]
    turns = itertools.chain.from_iterable(map(turns_of, conversations))
    speculators, _ = load_speculators(config, turns, names[1:])
    target, results = speculators[0].target, []
    trials = run_trials(
        speculators, conversations, config.max_new_tokens, config.baseline, config.on_prompt
    )
    for name, speculator, own in zip(names, speculators, trials, strict=True):
        first = None if own is trials[0] else trials[0]
        result = _summarize(config, name, speculator, groups, own, first)
        if result.identical not in (None, 1):
            mismatch = explain_mismatch(target, own, conversations)
            result = dataclasses.replace(result, mismatch=mismatch)
            _log.warning("%s: %s", name, mismatch)
        results.append(result)
    evaluation = dataclasses.replace(results[0], compared=tuple(results[1:]))
    if page:
        try:
            write_eval_report(page, target, evaluation, decoded_of(speculators[0], trials[0]))
        except Exception as error:
            error.add_note(f"The figures were: {evaluation}")
            raise
    return evaluation


def _read_rows(config: EvalConfig) -> list[tuple[str, Conversation]]:
    """Read the rows that the limits leave, each after the name of its group."""
    source, counts = open_source(config, config.data, HELD_OUT), Counts(config.skip_malformed)
    files, sizes = source.part_names, collections.Counter[str]()
    if len(set(short := list(map(os.path.basename, files)))) == len(files):
        files = short

    def rows() -> Iterator[tuple[str, Conversation]]:
        for (_, part), file in zip(source.read_parts(counts, False), files, strict=True):
            for conversation in part:
                group = (config.group_by == "category" and conversation.category) or file
                sizes[group] += 1
                if sizes[group] <= (config.limit_per_group or sizes[group]):
                    yield group, conversation

    if not (chosen := list(itertools.islice(rows(), config.limit))):
        raise InputError(f"no prompt to evaluate on: {'; '.join(counts.reasons())}")
    for line in counts.reasons():
        _log.warning("%s", line)
    return chosen


def _summarize(
    config: EvalConfig,
    name: str,
    speculator: "Speculator",
    groups: tuple[str, ...],
    trials: list["Trial"],
    first: list["Trial"] | None,
) -> Evaluation:
    """Sum up one drafter's trials, in all and by group. `groups` has each row's."""
    from .._base.devices import dtype_name
    from .._decoding.compare import summarize

    options = {"temperature": config.temperature, "top-k": config.top_k, "top-p": config.top_p}
    sampling = ", ".join(f"{key} {value:g}" for key, value in options.items() if value) or "greedy"
    dtype = dtype_name(speculator.target.model.dtype)
    method = describe_method(sampling, config.max_new_tokens, speculator.block_size, dtype)

    def of(group: str | None) -> Evaluation:
        places = [at for at, trial in enumerate(trials) if group in (None, groups[trial.row])]
        paired = [first[at] for at in places] if first else None
        result = summarize(speculator, [trials[at] for at in places], paired)
        return dataclasses.replace(result, drafter=name, method=method)

    parts = {group: of(group) for group in dict.fromkeys(groups)}
    return dataclasses.replace(of(None), groups=parts if len(parts) > 1 else {})


def _report_path(name: str | Path) -> Path:
    """Check where the report goes, before the decoding, which may take hours."""
    path = Path(os.path.expanduser(name))
    if path.suffix.lower() not in (".html", ".htm") or os.path.isdir(path):
        raise InputError(f"--report must name a file that ends in .html, not {str(name)!r}")
    if not os.path.isdir(path.parent) or not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write --report {path}: {path.parent} is no folder to write in")
    return path


def print_evaluation(result: Evaluation) -> None:
    if table := evaluation_table(result):
        print(as_text(table), end="\n\n")
    if result.compared:
        print("Each difference is from the first drafter, with a standard error paired by row.")
        return
    length = with_error(result.acceptance_length, result.standard_error)
    print(f"acceptance_length  {length}  tokens per verification pass")
    if result.speedup is not None:
        print(f"speedup            {result.speedup:.2f}  times plain decoding")
    if (share := result.identical) is not None:
        print(f"identical          {share:.2f}  of {result.prompts} outputs equal plain greedy")


@command("eval", "compare speculative and plain decoding", flags_of(EvalConfig, JsonFlag))
def main(json: bool = False, **flags: Any) -> None:
    if json:
        print(dumps(dataclasses.asdict(evaluate(**flags))))
        return

    from .._report.console import ProgressDisplay

    with ProgressDisplay("prompt") as display:
        evaluation = evaluate(**flags, on_prompt=display.count)
    print_evaluation(evaluation)
    if "report" in flags:
        print(f"The report is in {flags['report']}")
