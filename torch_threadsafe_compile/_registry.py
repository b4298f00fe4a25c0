"""Counts users, applies each patch when its module is imported, and removes them all again."""

import difflib
import functools
import importlib
import re
import sys
import threading
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Literal, TypedDict

from ._environment import ALLOW_UNTESTED, SKIP, is_on, skipped
from ._import_hook import ImportHook
from ._mechanisms.code_swap import SwapCode
from ._mechanisms.edits import Layer
from ._mechanisms.patient_lock import log
from ._mechanisms.threads import after_fork
from ._mechanisms.turn import TURNS
from ._patch import Edit, NotNeeded, Patch, Unsupported

TESTED_RELEASES = ("2.9", "2.10", "2.11", "2.12", "2.13", "2.14", "2.15", "2.16")
_OPT_IN = f"opt in with enable(allow_untested=True) or {ALLOW_UNTESTED}=1"


class PatchStatus(TypedDict):
    state: Literal[
        "applied", "pending", "not needed", "unsupported", "untested", "skipped", "disabled"
    ]
    reason: str


class UnsupportedPatchError(RuntimeError):
    """A patch cannot apply to this torch, and `strict=True` was asked for."""


class UnsupportedPatchWarning(RuntimeWarning):
    """A patch cannot apply to this torch, so the state that it covers stays shared."""


@dataclass(frozen=True, eq=False)
class User:
    """One call of `enable()`."""

    strict: bool
    skip: frozenset[str]
    allow_untested: bool


class Registry:
    """`_lock` guards all attributes. Import hooks take it, so its holder must never import."""

    def __init__(self, patches: Sequence[Patch]) -> None:
        self._patches = patches
        self._lock = threading.RLock()
        self._users: list[User] = []
        self._choices: tuple[frozenset[str], bool] = (frozenset(), False)  # those in force
        self._hook = ImportHook((patch.module for patch in patches), self._on_import)
        self._imported: dict[str, ModuleType] = {}
        self._outcomes: dict[str, PatchStatus] = {}
        self._edits: list[Edit] = []
        self._warned: set[str] = set()
        after_fork(lambda: setattr(self, "_lock", threading.RLock()))

    def new_user(
        self, strict: bool = False, skip: Iterable[str] = (), allow_untested: bool = False
    ) -> User:
        """Check the arguments of `enable()`, and add what the environment asks for."""
        skip = frozenset([skip] if isinstance(skip, str) else skip)
        names = [patch.name for patch in self._patches]
        for unknown in sorted((skip | skipped()).difference(names)):
            source = "skip" if unknown in skip else SKIP
            guess = difflib.get_close_matches(unknown, names, n=1)
            hint = f"Did you mean {guess[0]!r}?" if guess else "status() lists the patches."
            raise ValueError(f"{source}: there is no patch named {unknown!r}. {hint}")
        return User(strict, skip | skipped(), is_on(ALLOW_UNTESTED) or allow_untested)

    def add_user(self, user: User, *, as_first: bool = False) -> None:
        _warn_without_gil()
        self._watch_imports()
        with self._lock:
            self._users.insert(0 if as_first else len(self._users), user)
            try:
                self.reconcile()
                self._report(user.strict)
            except BaseException:
                self.remove_user(user)
                raise

    def remove_user(self, user: User | None = None) -> None:
        """Take back this call, or else the latest."""
        with self._lock:
            if user in self._users:
                self._users.remove(user)
            elif self._users:
                self._users.pop()
            self.reconcile()

    def reconcile(self) -> None:
        """Bring torch in line with what users want. A trace under way calls this as it ends."""
        with self._lock:
            wanted = (
                frozenset().union(*(user.skip for user in self._users)),
                any(user.allow_untested for user in self._users),
            )
            if self._edits and (not self._users or wanted != self._choices):
                TURNS.run_if_idle(self._undo)  # all of it, since patches lie on top of each other
            if not self._edits:
                self._choices = wanted
                self._outcomes.clear()
            if self._users:
                self._apply_ready()

    def status(self) -> dict[str, PatchStatus]:
        if self._users:
            self._watch_imports()
        with self._lock:
            self._mend()
            return {patch.name: self._status_of(patch) for patch in self._patches}

    def _status_of(self, patch: Patch) -> PatchStatus:
        outcome = self._outcomes.get(patch.name)
        if self._users:
            if outcome:
                return outcome.copy()
            if patch.module in self._imported:
                return {"state": "pending", "reason": f"it needs {' and '.join(patch.needs)}"}
            return {"state": "pending", "reason": f"{patch.module} is not imported yet"}
        if outcome and outcome["state"] == "applied":
            return {"state": "applied", "reason": "until the trace or compile under way ends"}
        return {"state": "disabled", "reason": "enable() is not in force"}

    def _watch_imports(self) -> None:
        self._hook.install()  # for good: taking it out could make a search under way skip a finder
        for name in dict.fromkeys(patch.module for patch in self._patches):
            if name in sys.modules and name not in self._imported:
                # Waits if another thread is half way through the module, which a hook would not.
                # It also catches an import that had begun, unseen, when the hook was set.
                self._on_import(importlib.import_module(name))

    def _on_import(self, module: ModuleType) -> None:
        with self._lock:
            self._imported[module.__name__] = module
            if self._users:
                self._apply_ready()
                self._report(any(user.strict for user in self._users))

    def _mend(self) -> None:
        for edit in self._edits:
            if isinstance(edit, Layer):
                edit.mend()

    def _apply_ready(self) -> None:
        self._mend()
        for patch in self._patches:
            is_ready = patch.module in self._imported and self._outcomes.keys() >= set(patch.needs)
            if is_ready and patch.name not in self._outcomes:
                self._outcomes[patch.name] = self._apply(patch)

    def _apply(self, patch: Patch) -> PatchStatus:
        skip, allow_untested = self._choices
        if patch.name in skip:
            return {"state": "skipped", "reason": f"left out by enable(skip=...) or {SKIP}"}
        for name in patch.needs:
            needed = self._outcomes[name]
            if needed["state"] not in ("applied", "not needed"):
                return {"state": needed["state"], "reason": f"it needs {name}: {needed['reason']}"}
        try:
            edits = patch.plan(self._imported[patch.module])
        except NotNeeded as reason:
            return {"state": "not needed", "reason": str(reason)}
        except Unsupported as reason:
            return {"state": "unsupported", "reason": str(reason)}
        except Exception as error:  # a release can differ in ways that no check foresaw
            return {"state": "unsupported", "reason": f"{type(error).__name__}: {error}"}
        is_invasive = patch.emulates or any(isinstance(edit, SwapCode) for edit in edits)
        if is_invasive and not allow_untested and not _is_tested(_torch_version()):
            return {"state": "untested", "reason": _OPT_IN}
        for edit in edits:
            edit.apply()
            self._edits.append(edit)
        return {"state": "applied", "reason": ""}

    def _undo(self) -> None:
        while self._edits:
            self._edits.pop().undo()

    def _report(self, strict: bool) -> None:
        modules = {patch.name: patch.module for patch in self._patches}
        for name, outcome in list(self._outcomes.items()):
            if outcome["state"] == "unsupported":
                package, version = _package_of(modules[name])
                message = (
                    f"torch_threadsafe_compile: patch {name} cannot apply to {package} {version}: "
                    f"{outcome['reason']}. The state that it covers stays shared between threads. "
                    f"Upgrade torch-threadsafe-compile, or use a {package} release that it lists."
                )
            elif outcome["state"] == "untested":
                message = (
                    f"torch_threadsafe_compile is tested on torch {TESTED_RELEASES[0]} to "
                    f"{TESTED_RELEASES[-1]}, not on {_torch_version()}. Patches that swap code or "
                    "emulate internals are left out, so their state stays shared between threads; "
                    f"status() lists them. Upgrade torch-threadsafe-compile, or {_OPT_IN} "
                    "and check the result with: python -m torch_threadsafe_compile doctor"
                )
            else:
                continue
            if strict:
                raise UnsupportedPatchError(message)
            if message not in self._warned:
                self._warned.add(message)
                warnings.warn(message, UnsupportedPatchWarning, stacklevel=4)


@functools.cache
def _warn_without_gil() -> None:
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        log.warning(
            "This Python runs without the GIL. Dynamo's C code can then crash when threads call "
            "compiled functions at once, and no patch prevents that. Set PYTHON_GIL=1."
        )


def _torch_version() -> str:
    return str(getattr(sys.modules.get("torch.version"), "__version__", "(not imported)"))


def _package_of(module: str) -> tuple[str, str]:
    """The name and version of what a patch edits. Python's modules are edited for torch's sake."""
    name = module.partition(".")[0]
    if name == "torch" or name in sys.stdlib_module_names:
        return "torch", _torch_version()
    return name, str(getattr(sys.modules.get(name), "__version__", "(of unknown version)"))


def _is_tested(version: str) -> bool:
    """Nightlies and vendors' builds from source lie between releases, and do not count."""
    release = re.fullmatch(r"(\d+\.\d+)\.\d+(\.post\d+)?(\+.*)?", version)
    return release is not None and release[1] in TESTED_RELEASES
