"""Run a race on stock torch or with the library, and say what came of it."""

import importlib
import os
import re
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .. import _REGISTRY, PatchStatus, Stats, disable, enable, stats, status
from .._patches import PATCHES
from .interleaving import PATIENCE
from .processes import ChildFailed, in_fresh_process
from .races import Race, Scenario
from .races.support import Counting, X, keep_cuda_stand_in_alive
from .verdict import OK, CannotTry, Verdict

_EXCEPTION = re.compile(r"^Traceback.*\n(?: .*\n)+(?:[\w.]*\.)?(.*)", re.MULTILINE)
_BARE_ASSERT = re.compile(r"^    (assert .*)\n(?:    .*\n)*AssertionError$", re.MULTILINE)


@dataclass(frozen=True)
class Trial:
    failure: str | None  # a traceback, or how the process died
    output: str  # with the threads' stacks, after a hang or a crash
    stats: Stats | None = None  # unless it failed

    @property
    def _text(self) -> str:
        """A failed `assert` with no message, as torch had to 2.10, gets its source for one."""
        return _BARE_ASSERT.sub(r"\g<0>: \1", self.failure or "")

    def shows(self, symptom: str) -> bool:
        """Quoted source does not count: an `assert` that never ran has the symptom in it too."""
        lines = self._text.splitlines()
        return any(re.search(symptom, line) for line in lines if not line.startswith("    "))

    @property
    def summary(self) -> str:
        if self.failure is None:
            return OK
        raised = _EXCEPTION.findall(self._text)
        return re.sub("^(Assertion|Runtime)Error: ", "", raised[-1]) if raised else self.failure


@dataclass(frozen=True)
class Comparison:
    race: Race
    stock: Trial
    library: Trial

    @property
    def verdict(self) -> Verdict:
        if self.library.failure is None:
            return Verdict.FIXED_BY_LIBRARY if self.stock.failure else Verdict.FIXED_IN_TORCH
        known = self.race.stock_symptom
        if self.stock.failure and not (self.stock.shows(known) or self.library.shows(known)):
            return Verdict.INCONCLUSIVE
        return Verdict.REMAINS

    @property
    def stock_summary(self) -> str:
        is_other = self.stock.failure and not self.stock.shows(self.race.stock_symptom)
        return f"unexpected: {self.stock.summary}" if is_other else self.stock.summary


def compare(race: Race, patience: float = PATIENCE, **options: Any) -> Comparison:
    stock = run_trial(race, with_library=False, patience=patience)
    return Comparison(race, stock, run_trial(race, with_library=True, patience=patience, **options))


def run_trial(
    race: Race, *, with_library: bool, patience: float = PATIENCE, **options: Any
) -> Trial:
    """The `options` are those of `enable()`."""
    with tempfile.TemporaryDirectory() as folder:
        output, failure, counted = Path(folder, "output"), None, None
        output.touch()
        try:
            counted = in_fresh_process(
                _run,
                race.run,
                race.patch,
                options if with_library else None,
                output,
                patience=patience,
                new_interpreter=race.new_interpreter,
            )
        except ChildFailed as error:
            failure = str(error)
        return Trial(failure, output.read_text(errors="replace"), counted)


def _run(scenario: Scenario, patch: str, options: dict[str, Any] | None, output: Path) -> Stats:
    with output.open("wb") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    warnings.simplefilter("default")  # under `-W error`, any of torch's would pass for a fault
    if options is not None:
        enable(**options)
    else:
        while any(it["state"] != "disabled" for it in status().values()):  # as by a sitecustomize
            disable()
        if patch != "fake_cuda_guard":
            keep_cuda_stand_in_alive()
    scenario()
    return stats()


def status_after_imports() -> dict[str, PatchStatus]:
    """Return what becomes of each patch on this torch, or say why no race can be tried here."""
    if not __debug__:
        raise CannotTry("The races are made of assertions. Run without -O or PYTHONOPTIMIZE.")
    try:
        _REGISTRY.checked_options()  # which checks the environment's variables
    except ValueError as error:
        raise CannotTry(error) from None
    try:
        statuses, compiles = in_fresh_process(_enable_and_compile)
    except ChildFailed as error:
        raise CannotTry(f"enable() and one compile, in one thread, failed:\n{error}") from None
    if not compiles:
        raise CannotTry(
            "torch.compile does nothing here. Unset TORCHDYNAMO_DISABLE and TORCH_COMPILE_DISABLE."
        )
    return statuses


def _enable_and_compile() -> tuple[dict[str, PatchStatus], bool]:
    warnings.simplefilter("ignore")  # the statuses say it all
    enable()
    absent: dict[str, PatchStatus] = {}
    for patch in PATCHES:
        try:
            importlib.import_module(patch.module)
        except ImportError as error:
            if patch.module.startswith("torch"):
                absent[patch.name] = {"state": "unsupported", "reason": str(error)}
            else:
                absent[patch.name] = {"state": "not needed", "reason": str(error)}
    backend = Counting()
    torch.compile(lambda x: x + 1, backend=backend)(X)
    return status() | absent, bool(backend.runs)
