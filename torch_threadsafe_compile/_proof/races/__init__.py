"""The one set of scenarios that the doctor, the stress suite and the project's tests run.

A race is a function that fixes an order of threads with events, and then asserts that each got what
it would get alone. It runs in a process of its own, so it need not clean up. It imports torch's
internals in its body, so that a release which lacks one breaks that race alone.

`support.py` has work that can pause, and ways to overlap it. Pass `**ON_A_GPU` to `race` if it
needs one, and `slow=True` if it takes more than a second or two.
"""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

Scenario = Callable[[], None]


class Requirement(NamedTuple):
    what: str
    is_met: Callable[[], object]


@dataclass(frozen=True)
class Race:
    run: Scenario
    patch: str
    symptom: str  # a pattern for what it raises when that patch is missing
    masked_by: str | None = None  # the symptom of another race, which stock torch may hit first
    needs: Requirement | None = None
    new_interpreter: bool = False  # it needs a GPU, or must not find the compiler imported
    slow: bool = False  # the doctor leaves it out

    @property
    def name(self) -> str:
        return self.run.__name__

    @property
    def stock_symptom(self) -> str:
        return "|".join(filter(None, [self.symptom, self.masked_by]))

    def why_not_here(self) -> str | None:
        return f"needs {self.needs.what}" if self.needs and not self.needs.is_met() else None


_races: list[Race] = []


def race(patch: str, symptom: str, **details: Any) -> Callable[[Scenario], Scenario]:
    def register(scenario: Scenario) -> Scenario:
        _races.append(Race(scenario, patch, symptom, **details))
        return scenario

    return register


def all_races() -> list[Race]:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return sorted(_races, key=lambda race: race.run.__module__)
