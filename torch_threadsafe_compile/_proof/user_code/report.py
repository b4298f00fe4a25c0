"""The text of a failure."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable

import torch

from ... import status
from .findings import Finding

UNREPEATABLE = (
    "check_threads: two serial runs gave different results, so there is nothing to compare the "
    "threads with. No thread has run yet.\n\n{}\n\n"
    "The function is random or keeps state. Use eval mode or a seeded torch.Generator of its own, "
    "loosen rtol and atol, or return only what repeats. With None for a result, errors, eager "
    "fallbacks and hangs are still checked."
)
PER_THREAD = (
    "Nothing else was running, so the function depends on the thread that calls it. Of the test's "
    "per-thread state, only grad mode, inference mode and autocast reach other threads: set the "
    "rest, such as config.patch or a default device, inside the function."
)
LASTING = (
    "It went wrong with nothing else running, so the check ended there. Either the function "
    "changes from call to call, or the threads left state behind, which later tests may meet too."
)
DAMAGE = "The threads left torch in a bad state, so later tests in this process may fail too."
DRAWS = (
    "The function seeds or draws from torch's default generator, which threads share. If results "
    "depend on that, turn the library on and seed in each call, or give each a torch.Generator."
)
RECOMPILES = (
    "The function compiles again on every call, so enough calls reach the recompile limit even "
    "without threads."
)
STUCK = (
    "A thread cannot be killed, and may hold locks that later tests, teardown or Python's exit "
    "need. If it is still there when this test ends, pytest stops. If it was only slow, pass a "
    "timeout above {:.3g} s."
)


class Report:
    def __init__(self) -> None:
        self.sections: dict[str, str] = {}
        self.notes: list[str] = []

    def add(self, run: str, findings: Iterable[Finding]) -> bool:
        """Return whether there were any."""
        names = defaultdict(list)
        for name, finding in findings:
            names[finding].append(name)
        groups = [f"{', '.join(who)} {_hanging(what)}" for what, who in names.items()]
        if groups:
            self.sections[run] = "\n".join(groups)
        return bool(groups)

    def __str__(self) -> str:
        runs_by_text = defaultdict(list)
        for run, text in self.sections.items():
            runs_by_text[text].append(run)
        headline = f"check_threads failed {'; '.join(self.sections)}"
        sections = [f"--- {'; '.join(runs)} ---\n{text}" for text, runs in runs_by_text.items()]
        notes = [textwrap.fill(note, 96) for note in (*self.notes, _about_the_library())]
        return "\n\n".join([headline, *sections, *notes])


def _hanging(text: str) -> str:
    return text.replace("\n", "\n    ")


def _about_the_library() -> str:
    states = {name: patch["state"] for name, patch in status().items()}
    start = f"On torch {torch.__version__}, torch_threadsafe_compile was"
    if set(states.values()) == {"disabled"}:
        return (
            f"{start} off. If the fault is torch's, call torch_threadsafe_compile.enable() before "
            "threads start, in your program and in conftest.py, or set TORCH_THREADSAFE_COMPILE=1."
        )
    gaps = ("skipped", "untested", "unsupported")
    if left_out := [f"{name} ({state})" for name, state in states.items() if state in gaps]:
        return f"{start} on, without these patches: {', '.join(left_out)}. status() says why."
    return (
        f"{start} on. Look for state that your own code shares between calls, and under "
        '"What stays shared" in docs/library/usage.md.'
    )
