"""Each race runs in a fresh process on stock torch, and in another with the library."""

from collections.abc import Callable

import pytest

from .._proof.races import Race, all_races
from .._proof.trials import compare, status_after_imports
from .._proof.verdict import CannotTry, Verdict
from ._summary import PROPERTY


@pytest.fixture(scope="module")
def patches() -> dict[str, str]:
    try:
        statuses = status_after_imports()
    except CannotTry as error:
        pytest.fail(str(error), pytrace=False)
    return {
        name: ": ".join(filter(None, [it["state"], it["reason"]])) for name, it in statuses.items()
    }


@pytest.mark.parametrize("race", all_races(), ids=lambda race: race.name)
def test_race(
    race: Race, patches: dict[str, str], record_property: Callable[[str, object], None]
) -> None:
    if reason := race.why_not_here():
        pytest.skip(reason)
    result = compare(race)
    record_property(PROPERTY, [race.name, result.stock_summary, result.library.summary])
    if result.library.failure:
        pytest.fail(
            f"{race.name}, with the library ({result.verdict}; patch {race.patch} is "
            f"{patches[race.patch]}):\n{result.library.output}{result.library.failure}",
            pytrace=False,
        )
    if result.verdict is Verdict.FIXED_IN_TORCH:
        pytest.skip(result.verdict.value)
