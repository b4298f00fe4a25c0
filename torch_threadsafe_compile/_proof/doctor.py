"""The `doctor` command: gather the findings as plain data, then show them as text or JSON."""

import dataclasses
import importlib.metadata
import json
import os
import platform
import sys
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from . import doctor_text
from .processes import CAN_FORK, NO_NUMPY, start_fork_server, usable_cores
from .verdict import CannotTry

if TYPE_CHECKING:
    from .trials import Comparison, Trial

FORMAT_VERSION = 1
_PATIENCE = 30  # seconds for one side of a probe, which takes about one


def main(*, as_json: bool) -> int:
    """Return 0 if no fault remains with the library on, 1 if one does, and 2 if nothing ran."""
    try:
        _prepare()
        findings = examine()
    except KeyboardInterrupt:
        return 130
    except CannotTry as error:
        print(f"doctor: {error}", file=sys.stderr)
        return 2
    except Exception:  # left alone, it would exit with the code for a fault that remains
        traceback.print_exc()
        return 2
    try:
        print(
            json.dumps(findings, indent=2) if as_json else doctor_text.render(findings), flush=True
        )
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0 if findings["ok"] else 1


def _prepare() -> None:
    # `python -m` puts the current folder first, where torch would find a user's `profile.py`.
    if sys.path[0] == os.getcwd() and not os.path.isdir("torch_threadsafe_compile"):
        del sys.path[0]
    warnings.filterwarnings("ignore", NO_NUMPY)
    if CAN_FORK:
        start_fork_server()  # it imports torch while this process does
    else:
        print("Outside Linux each probe imports torch anew, which takes minutes.", file=sys.stderr)
    if sys.stderr.isatty():
        print("Trying each race with and without the library ...", file=sys.stderr)


def examine() -> dict[str, Any]:
    from .races import all_races
    from .trials import compare, status_after_imports

    patches = status_after_imports()
    left_out = {
        race.name: reason
        for race in all_races()
        if (reason := race.why_not_here() or (race.slow and "slow"))
    }
    races = [race for race in all_races() if race.name not in left_out]
    with ThreadPoolExecutor(usable_cores()) as pool:
        comparisons = list(pool.map(lambda race: compare(race, _PATIENCE), races))
    all_in_force = all(patch["state"] in ("applied", "not needed") for patch in patches.values())
    return {
        "format_version": FORMAT_VERSION,
        "ok": all_in_force and not any(each.library.failure for each in comparisons),
        "versions": _versions(),
        "patches": patches,
        "probes": {each.race.name: _probe(each) for each in comparisons},
        "left_out": left_out,
    }


def _probe(comparison: "Comparison") -> dict[str, Any]:
    def side(trial: "Trial", summary: str) -> dict[str, Any]:
        return {"ok": trial.failure is None, "summary": summary, **dataclasses.asdict(trial)}

    return {
        "patch": comparison.race.patch,
        "verdict": comparison.verdict,
        "stock": side(comparison.stock, comparison.stock_summary),
        "library": side(comparison.library, comparison.library.summary),
    }


def _versions() -> dict[str, str | None]:
    import torch

    def installed(name: str) -> str | None:
        found = importlib.metadata.distributions(name=name)
        return next((distribution.version for distribution in found), None)

    return {
        "torch-threadsafe-compile": installed("torch-threadsafe-compile"),
        "torch": str(torch.__version__),
        "triton": installed("triton"),
        "wrapt": installed("wrapt"),
        "python": platform.python_version(),
        "platform": platform.platform(),
    }
