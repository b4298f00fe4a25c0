"""`eval`: compare speculative and plain decoding."""

import dataclasses
import itertools
import logging
import os
from collections.abc import Callable
from dataclasses import KW_ONLY, MISSING, dataclass
from json import dumps
from pathlib import Path
from typing import Any

from .._base.errors import InputError
from .._base.metrics import Evaluation
from .._data.counts import Counts
from .._data.sources import HELD_OUT, open_source
from .._settings.data import DataSettings
from .._settings.decoding import SamplingSettings, SpeculationSettings
from .._settings.fields import Paths, setting, setting_of
from .flags import JsonFlag, command, flags_of, takes

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvalConfig(DataSettings, SpeculationSettings):
    data: Paths = setting(MISSING, "held-out prompts")
    _: KW_ONLY
    split: str | None = setting_of(DataSettings, "split", shown="validation or test")
    limit: int | None = setting(None, "use the first N prompts only", minimum=1)
    max_new_tokens: int = setting_of(SamplingSettings, "max_new_tokens", 64, minimum=2)
    seed: int | None = setting_of(SamplingSettings, "seed", 0)
    report: str | Path | None = setting(None, "write an HTML report there", metavar="FILE")
    on_prompt: Callable[[int, int], None] | None = None


@takes(EvalConfig)
def evaluate(config: EvalConfig) -> Evaluation:
    """Decode the first `limit` prompts of `data` with and without the drafter, and compare.

    `on_prompt` gets the number of prompts done, and their total. `report` is an HTML file to write.
    """
    page = None if config.report is None else _report_path(config.report)
    source, counts = open_source(config, config.data, HELD_OUT), Counts(config.skip_malformed)
    conversations = list(itertools.islice(source.read(counts, need_answers=False), config.limit))
    if not conversations:
        raise InputError(f"no prompt to evaluate on: {'; '.join(counts.reasons())}")
    for line in counts.reasons():
        _log.warning("%s", line)

    from .._decoding.compare import compare
    from .._decoding.speculator import load_speculator
    from .reports import write_eval_report

    speculator, prompts = load_speculator(config, conversations)
    evaluation, decoded = compare(speculator, prompts, config.max_new_tokens, config.on_prompt)
    if page:
        try:
            write_eval_report(page, config, speculator.target, evaluation, decoded)
        except Exception as error:
            error.add_note(f"The figures were: {evaluation}")
            raise
    return evaluation


def _report_path(name: str | Path) -> Path:
    """Check where the report goes, before the decoding, which may take hours."""
    path = Path(os.path.expanduser(name))
    if path.suffix.lower() not in (".html", ".htm") or os.path.isdir(path):
        raise InputError(f"--report must name a file that ends in .html, not {str(name)!r}")
    if not os.path.isdir(path.parent) or not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write --report {path}: {path.parent} is no folder to write in")
    return path


def print_evaluation(result: Evaluation) -> None:
    print(f"acceptance_length  {result.acceptance_length:.2f}  tokens per verification pass")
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
