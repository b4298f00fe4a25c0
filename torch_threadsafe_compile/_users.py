"""The calls of `enable()` that are in force, and which of them a `disable()` takes back."""

import difflib
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ._environment import ALLOW_UNTESTED, SKIP, is_on, skipped
from ._mechanisms.threads import callers, is_stdlib, module_of


class Options(NamedTuple):
    strict: bool = False
    skip: frozenset[str] = frozenset()
    allow_untested: bool = False


class Caller(NamedTuple):
    package: str
    module: str
    thread: int


@dataclass(frozen=True, eq=False)
class User:
    """One call of `enable()`. An `enabled()` block has no caller, since only its end removes it."""

    options: Options
    caller: Caller | None
    is_automatic: bool = False


def checked_options(
    patches: Sequence[str], strict: bool, skip: Iterable[str], allow_untested: bool
) -> Options:
    """Check the arguments of `enable()`, and add what the environment asks for."""
    skip = frozenset([skip] if isinstance(skip, str) else skip)
    for unknown in sorted((skip | skipped()).difference(patches)):
        source = "skip" if unknown in skip else SKIP
        guess = difflib.get_close_matches(unknown, patches, n=1)
        hint = f"Did you mean {guess[0]!r}?" if guess else "status() lists the patches."
        raise ValueError(f"{source}: there is no patch named {unknown!r}. {hint}")
    return Options(strict, skip | skipped(), is_on(ALLOW_UNTESTED) or allow_untested)


def combined(users: Sequence[User]) -> Options:
    return Options(
        any(user.options.strict for user in users),
        frozenset().union(*(user.options.skip for user in users)),
        any(user.options.allow_untested for user in users),
    )


def caller() -> Caller:
    """Who is calling this package, perhaps through `atexit` or an `ExitStack`."""
    modules = (m for m in map(module_of, callers()) if not is_stdlib(m))
    module = next((m for m in modules if m.partition(".")[0] != __package__), "")
    return Caller(module.partition(".")[0], module, threading.get_ident())


def taken_back(users: Sequence[User], by: Caller, known_packages: set[str]) -> User | None:
    """The calling package's latest call, preferring those from the same module and thread.

    Failing that, it is the latest of all, or the automatic one if the package has enabled before.
    """
    calls = {user: user.caller for user in reversed(users) if user.caller}
    if own := [user for user in calls if calls[user].package == by.package]:
        explicit = [user for user in own if not user.is_automatic] or own
        return max(explicit, key=lambda user: (calls[user] == by, calls[user].module == by.module))
    is_stranger = by.package not in known_packages
    return next((user for user in calls if is_stranger or user.is_automatic), None)
