"""The report of an evaluation: where it may go, and what it says of the set-up."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from .._errors import InputError
from .._metrics import Evaluation
from .._run.folder import RunFolder
from .settings import Decoding
from .trial import Trial

if TYPE_CHECKING:
    from .._target import Target


def report_path(name: str | Path) -> Path:
    """Checked before the decoding, which may take hours."""
    path = Path(os.path.expanduser(name))
    if path.suffix.lower() not in (".html", ".htm") or os.path.isdir(path):
        raise InputError(f"--report must name a file that ends in .html, not {str(name)!r}")
    if not os.path.isdir(path.parent) or not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write --report {path}: {path.parent} is no folder to write in")
    return path


def write_eval_report(
    path: Path, settings: Decoding, target: "Target", evaluation: Evaluation, trial: Trial
) -> None:
    from .._report import write_report

    sampling = {
        "temperature": settings.temperature,
        "top-k": settings.top_k,
        "top-p": settings.top_p,
    }
    method = ", ".join(f"{name} {value:g}" for name, value in sampling.items() if value) or "greedy"
    dtype = str(target.model.dtype).removeprefix("torch.")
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
    write_report(path, trial, tokenizer=target.info.tokenizer, facts=facts, metrics=metrics)
