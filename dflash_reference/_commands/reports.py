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
from .._settings.decoding import SpeculationSettings
from .._target.model import Target
from .._training.folder import RunFolder
from .._training.run import TrainingRun

_log = logging.getLogger(__name__)

_FLATTERY = (
    "The drafter was trained on these prompts, so the figures flatter it. For figures that you can "
    "trust, run `eval --report` on held-out prompts, or train with `--validation-data`."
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
    dtype = dtype_name(plan.drafter_dtype)
    facts = {
        "Target": plan.target.name,
        "Drafter": str(folder.drafter.absolute()),
        "Shape": (
            f"depth {len(drafter.layer_types)}, block size {drafter.block_size}, "
            f"taps {list(drafter.target_layer_ids)}, {dtype}"
        ),
        "Training": (
            f"{len(plan.samples):,} samples in batches of {plan.schedule.batch_size}, "
            f"peak learning rate {plan.recipe.learning_rate:g}"
        ),
        "Decoding": f"greedy, up to {plan.config.validation_tokens} tokens",
    }
    write_report(
        folder.report,
        run.decode(),
        tokenizer=plan.target.tokenizer,
        facts=facts,
        metrics=folder.metrics,
        caveat=_FLATTERY if plan.schedule.steps and not run.held_out else None,
    )


def write_eval_report(
    path: Path,
    settings: SpeculationSettings,
    target: Target,
    evaluation: Evaluation,
    decoded: Decoded,
) -> None:
    sampling = {
        "temperature": settings.temperature,
        "top-k": settings.top_k,
        "top-p": settings.top_p,
    }
    method = ", ".join(f"{name} {value:g}" for name, value in sampling.items() if value) or "greedy"
    dtype = dtype_name(target.model.dtype)
    facts = {
        "Target": target.info.name,
        "Drafter": str(settings.drafter),
        "Decoding": f"{method}, up to {settings.max_new_tokens} tokens, {dtype} on {target.device}",
        "Speed-up": f"{evaluation.speedup:.2f} times plain decoding",
    }
    if evaluation.identical is not None:
        facts["Equal to plain greedy"] = f"{evaluation.identical:.0%} of the outputs"
    # Only a run's own drafter gets its curves.
    folder = Path(os.path.expanduser(settings.drafter)).resolve()
    run = RunFolder(folder.parent)
    metrics = run.metrics if folder == run.drafter else None
    write_report(path, decoded, tokenizer=target.info.tokenizer, facts=facts, metrics=metrics)
