"""Gathers what the HTML reports of `train` and `eval` say."""

import logging
import os
import threading
from pathlib import Path

from .._base.devices import dtype_name
from .._base.errors import one_line
from .._base.heartbeat import wait_until
from .._base.metrics import Decoded, Evaluation
from .._concurrency.signals import Signals
from .._concurrency.threads import ThreadGroup
from .._concurrency.watchdog import Watchdog
from .._report.page import write_report
from .._report.table import evaluation_table
from .._target.model import Target
from .._training.folder import RunFolder
from .._training.run import TrainingRun

_log = logging.getLogger(__name__)

_FLATTERY = (
    "The drafter was trained on these prompts, so the figures flatter it. For figures that you can "
    "trust, run `eval --report` on held-out prompts, or train with `--validation-data`."
)
_NO_TARGET = (
    "No target ran, so drafts are compared with answers that the drafter was trained on. For "
    "figures that you can trust, run `eval --report` on held-out prompts."
)


def write_run_report(run: TrainingRun) -> None:
    """Write a finished run's report, or warn: no failure here may undo the run.

    The work has a thread of its own, which can be left behind if it stalls.
    """
    watchdog, ended = Watchdog(run.plan.config.stall_seconds), threading.Event()
    remedy = (
        f"The drafter in {run.folder.drafter} is whole, and `dflash-reference eval --report FILE` "
        "makes a report of it."
    )

    def write() -> None:
        _write_run_report(run)
        ended.set()

    _log.info("Making the report")
    try:
        with Signals(watchdog.heartbeat).caught(), watchdog, ThreadGroup(ended.set) as threads:
            threads.start("report", write)
            wait_until(ended.wait)
    except Exception as error:
        _log.warning("No report was made: %s. %s", one_line(error).rstrip("."), remedy)
    except BaseException as error:
        error.add_note(remedy)
        raise
    else:
        _log.info("The report is in %s", run.folder.report)


def _write_run_report(run: TrainingRun) -> None:
    folder, plan, drafter = run.folder, run.plan, run.plan.drafter
    dtype, depth = dtype_name(plan.drafter_dtype), len(drafter.layer_types)
    taps, tokenizer = list(drafter.target_layer_ids), plan.target.tokenizer
    facts = {
        "Target": plan.target.name,
        "Drafter": str(folder.drafter.absolute()),
        "Shape": f"depth {depth}, block size {drafter.block_size}, taps {taps}, {dtype}",
        "Training": (
            f"{len(plan.samples):,} samples in batches of {plan.schedule.batch_size}, "
            f"peak learning rate {plan.recipe.learning_rate:g}"
        ),
        "Decoding": f"greedy, up to {plan.config.validation_tokens} tokens",
    }
    caveat = _FLATTERY if plan.schedule.steps and not run.held_out else None
    if plan.config.has_stored_states:
        facts["Decoding"] = f"the data's answers, up to {plan.config.validation_tokens} tokens"
        caveat = _NO_TARGET
    decoded, path, metrics = run.decode(), folder.report, folder.metrics
    write_report(path, decoded, tokenizer=tokenizer, facts=facts, metrics=metrics, caveat=caveat)


def write_eval_report(path: Path, target: Target, result: Evaluation, decoded: Decoded) -> None:
    facts = {
        "Target": target.info.name,
        "Drafter": result.drafter,
        "Decoding": f"{result.method} on {target.device}",
    }
    if result.speedup is not None:
        facts["Speed-up"] = f"{result.speedup:.2f} times plain decoding"
    if result.standard_error is not None:
        facts["Standard error"] = f"{result.standard_error:.2f} of the acceptance length"
    if result.identical is not None:
        facts["Equal to plain greedy"] = f"{result.identical:.0%} of the outputs"
    write_report(
        path,
        decoded,
        tokenizer=target.info.tokenizer,
        facts=facts,
        metrics=_metrics_of(Path(os.path.expanduser(result.drafter)).resolve()),
        caveat=result.mismatch,
        table=evaluation_table(result),
    )


def _metrics_of(drafter: Path) -> Path | None:
    """Find the metrics of the run that this drafter is part of. Other neighbours get no curves."""
    for run in map(RunFolder, [drafter, *drafter.parents[:2]]):
        is_own = drafter in (run.drafter, run.best) or run.checkpoints in (drafter, drafter.parent)
        if is_own or (drafter == run.path and run.has_metrics):
            return run.metrics
    return None
