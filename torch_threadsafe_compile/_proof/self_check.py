"""Check each patch whose torch code differs from the tested releases. Print the outcomes as JSON.

A patch passes if ordinary programs still work with it. An invasive one must also cure its race.
"""

import contextlib
import importlib
import json
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .. import _REGISTRY, enable
from .._fingerprints import Dependencies, match_a_release
from .._patches import PATCHES
from .processes import CAN_FORK, in_fresh_process, start_fork_server, usable_cores

_PATIENCE = 60  # seconds for a trial, which takes about one


def ordinary_programs() -> None:
    """Compile, trace, export and draw: alone, and then beside an idle thread."""
    import torch
    from torch.fx.experimental.proxy_tensor import make_fx

    from .races.support import Counting, Pausing, X

    def with_a_break(x: Any) -> Any:
        x = model(x)
        torch._dynamo.graph_break()
        return x * torch.rand(4)

    for _ in range(2):
        torch._dynamo.reset()
        model, backend = Pausing(), Counting()
        whole = torch.compile(model, backend="aot_eager", fullgraph=True)
        exported = torch.export.export(model, (X,)).module()
        for same in (whole, whole, exported, torch.fx.symbolic_trace(model), make_fx(model)(X)):
            torch.testing.assert_close(same(X), model(X))
        whole(X).sum().backward()
        results = []
        for function in (with_a_break, *[torch.compile(with_a_break, backend=backend)] * 2):
            torch.manual_seed(0)
            results.append(function(X).tolist())
        assert results == results[:1] * 3, "a compiled function gave another result"
        assert (len(backend.compiles), len(backend.runs)) == (2, 4), "compiled code did not run"
        threading.Thread(target=threading.Event().wait, daemon=True).start()


def dependencies() -> dict[str, Dependencies]:
    """By patch, for all that this torch needs."""
    enable(allow_untested=True)
    for patch in PATCHES:
        if patch.module.startswith("torch"):
            with contextlib.suppress(ImportError):
                importlib.import_module(patch.module)
    return _REGISTRY.dependencies


def _needed_by(name: str) -> set[str]:
    needs = next(patch.needs for patch in PATCHES if patch.name == name)
    return {name}.union(*map(_needed_by, needs))


def check() -> dict[str, str | None]:
    from .races import Race, all_races
    from .trials import run_trial

    def failure(race: Race, skip: Iterable[str]) -> str | None:
        trial = run_trial(race, with_library=True, patience=_PATIENCE, skip=skip)
        return trial.failure and trial.summary

    def breakage(name: str) -> str | None:
        found = failure(ordinary, unfamiliar - _needed_by(name))
        return found and f"it breaks ordinary programs ({found})"

    def remaining_fault(name: str) -> str | None:
        if not needed[name].is_invasive:
            return None
        races = [race for race in all_races() if race.patch == name]
        race = min(races, key=lambda it: (bool(it.why_not_here()), it.slow), default=ordinary)
        if lack := race.why_not_here():
            return f"its check {lack}"
        found = failure(race, broken)
        return found and f"it fails {race.name} ({found})"

    def for_each(function: Callable[[str], Any], names: set[str]) -> dict[str, Any]:
        return dict(zip(sorted(names), pool.map(function, sorted(names)), strict=True))

    ordinary, needed = Race(ordinary_programs, "", ""), in_fresh_process(dependencies)
    unfamiliar = {name for name, used in needed.items() if not match_a_release(used.functions)}
    with ThreadPoolExecutor(usable_cores()) as pool:
        broken: dict[str, str | None] = {}
        if failure(ordinary, ()):
            if (stock := run_trial(ordinary, with_library=False, patience=_PATIENCE)).failure:
                sys.exit(f"its programs fail on stock torch too ({stock.summary})")
            broken = {name: why for name, why in for_each(breakage, unfamiliar).items() if why}
            if together := failure(ordinary, broken):
                return dict.fromkeys(unfamiliar, f"ordinary programs fail ({together})")
        return broken | for_each(remaining_fault, unfamiliar - broken.keys())


if __name__ == "__main__":
    if CAN_FORK:
        start_fork_server()  # it imports torch while this process does
    print(json.dumps(importlib.import_module(__spec__.name).check()))  # children import by name
