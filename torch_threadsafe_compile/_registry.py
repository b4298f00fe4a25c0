"""Counts users, applies each patch when its module is imported, and removes them all again."""

import contextlib
import functools
import importlib
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Literal, TypedDict

from . import _fingerprints, _self_check, _users
from ._environment import ALLOW_UNTESTED, SKIP
from ._import_hook import ImportHook
from ._mechanisms.counters import log
from ._mechanisms.edits import Layer
from ._mechanisms.global_lock import GLOBAL_LOCK
from ._mechanisms.threads import after_fork, single_threaded
from ._patch import Edit, NotNeeded, Patch, Unsupported
from ._users import Caller, Options, User

_STAYS = "it is to be skipped, but stays for as long as other threads run"


class PatchStatus(TypedDict):
    state: Literal[
        "applied", "pending", "not needed", "unsupported", "untested", "skipped", "disabled"
    ]
    reason: str


class UnsupportedPatchError(RuntimeError):
    """A patch cannot apply to this torch, and `strict=True` was asked for."""


class UnsupportedPatchWarning(RuntimeWarning):
    """A patch cannot apply to this torch, so the state that it covers stays shared."""


class Registry:
    """`_lock` guards all attributes. Import hooks take it, so its holder must never import."""

    def __init__(self, patches: Sequence[Patch]) -> None:
        self._patches = patches
        self._lock = threading.RLock()
        self._users: list[User] = []
        self._packages: set[str] = set()  # that have called `enable()`
        self._options = self._built_with = Options()  # now, and when the first patch was applied
        self._hook = ImportHook((patch.module for patch in patches), self._on_import)
        self._imported: dict[str, ModuleType] = {}
        self._outcomes: dict[str, PatchStatus] = {}
        self._edits: list[Edit] = []
        self._warned: set[str] = set()
        self.dependencies: dict[str, _fingerprints.Dependencies] = {}  # of each planned patch
        after_fork(lambda: setattr(self, "_lock", threading.RLock()))

    def checked_options(
        self, strict: bool = False, skip: Iterable[str] = (), allow_untested: bool = False
    ) -> Options:
        names = [patch.name for patch in self._patches]
        return _users.checked_options(names, strict, skip, allow_untested)

    def add_user(
        self, options: Options, caller: Caller | None, *, is_automatic: bool = False
    ) -> User:
        _warn_without_gil()
        self._watch_imports()
        user = User(options, caller, is_automatic)
        with self._lock:
            self._users.insert(0 if is_automatic else len(self._users), user)
            try:
                self.reconcile()
                self._report(options.strict)
            except BaseException:
                self.remove_user(user)
                raise
            self._packages |= {caller.package} - {""} if caller else set()
        return user

    def remove_user(self, user: User | None) -> None:
        with self._lock:
            if user in self._users:
                self._users.remove(user)
            self.reconcile()

    def take_back(self, caller: Caller) -> None:
        with self._lock:
            self.remove_user(_users.taken_back(self._users, caller, self._packages))

    def reconcile(self) -> None:
        """Bring torch in line with what users want. A trace under way calls this as it ends."""
        with self._lock:
            wanted = _users.combined(self._users)._replace(strict=False)
            if self._edits and (
                not self._users or (wanted != self._built_with and single_threaded())
            ):
                GLOBAL_LOCK.run_if_idle(
                    self._undo
                )  # all of it, since patches lie on top of each other
            if not self._edits:
                self._built_with = wanted
                self._outcomes.clear()
            elif wanted != self._options:  # what was left out can be added under running threads
                self._outcomes = {
                    name: outcome
                    for name, outcome in self._outcomes.items()
                    if outcome["state"] not in ("skipped", "untested")
                }
            self._options = wanted
            if self._users:
                self._apply_ready()

    def status(self) -> dict[str, PatchStatus]:
        if self._users:
            self._watch_imports()
        with self._lock:
            self.reconcile()
            return {patch.name: self._status_of(patch) for patch in self._patches}

    def _status_of(self, patch: Patch) -> PatchStatus:
        outcome = self._outcomes.get(patch.name)
        if self._users:
            if outcome and outcome["state"] == "applied" and patch.name in self._options.skip:
                return {"state": "applied", "reason": _STAYS}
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
                self._report(_users.combined(self._users).strict)

    def _reinstall(self) -> None:
        for edit in self._edits:
            if isinstance(edit, Layer):
                edit.reinstall()

    def _apply_ready(self) -> None:
        self._reinstall()
        for patch in self._patches:
            is_ready = patch.module in self._imported and self._outcomes.keys() >= set(patch.needs)
            if is_ready and patch.name not in self._outcomes:
                self._outcomes[patch.name] = self._apply(patch)

    def _apply(self, patch: Patch) -> PatchStatus:
        if patch.name in self._options.skip:
            return {"state": "skipped", "reason": f"left out by enable(skip=...) or {SKIP}"}
        for name in patch.needs:
            needed = self._outcomes[name]
            if needed["state"] not in ("applied", "not needed"):
                return {"state": needed["state"], "reason": f"it needs {name}: {needed['reason']}"}
        outcome = self._try(patch, patch.plan)
        has_failed = outcome["state"] in ("unsupported", "untested")
        if has_failed and patch.fallback and self._try(patch, patch.fallback)["state"] == "applied":
            return {"state": "applied", "reason": f"in a plainer way, since {outcome['reason']}"}
        return outcome

    def _try(self, patch: Patch, plan: Callable[[ModuleType], Sequence[Edit]]) -> PatchStatus:
        try:
            edits = plan(self._imported[patch.module])
            if plan is patch.plan and (failure := self._failed_check(patch, edits)):
                return {"state": "untested", "reason": failure}
            with contextlib.ExitStack() as rollback:
                for edit in edits:
                    edit.apply()
                    rollback.callback(edit.undo)
                rollback.pop_all()
        except NotNeeded as reason:
            return {"state": "not needed", "reason": str(reason)}
        except Unsupported as reason:
            return {"state": "unsupported", "reason": str(reason)}
        except Exception as error:  # a release can differ in ways that no check foresaw
            return {"state": "unsupported", "reason": f"{type(error).__name__}: {error}"}
        self._edits += edits
        return {"state": "applied", "reason": ""}

    def _failed_check(self, patch: Patch, edits: Sequence[Edit]) -> str | None:
        used = self.dependencies[patch.name] = _fingerprints.dependencies(patch, edits)
        if self._options.allow_untested or _fingerprints.match_a_release(used.functions):
            return None
        return _self_check.failure_of(patch.name, is_invasive=used.is_invasive)

    def _undo(self) -> None:
        while self._edits:
            self._edits.pop().undo()

    def _report(self, strict: bool) -> None:
        modules = {patch.name: patch.module for patch in self._patches}
        for name, outcome in list(self._outcomes.items()):
            if outcome["state"] == "applied" and name in self._options.skip:
                if self._is_news(name):
                    log.warning("Patch %s: %s. Skip it before they start.", name, _STAYS)
                continue
            if outcome["state"] == "unsupported" and not outcome["reason"].startswith("it needs"):
                package, version = _package_of(modules[name])
                message = (
                    f"torch_threadsafe_compile: patch {name} cannot apply to {package} {version}: "
                    f"{outcome['reason']}. The state that it covers stays shared between threads. "
                    f"Upgrade torch-threadsafe-compile, or use a {package} release that it lists."
                )
            elif outcome["state"] == "untested":
                message = (
                    f"torch_threadsafe_compile: the code of torch {_torch_version()} differs from "
                    f"the tested releases, and {_self_check.summary()}. The state that they cover "
                    "stays shared between threads, and status() gives each reason. Upgrade "
                    "torch-threadsafe-compile, or apply them all the same with "
                    f"enable(allow_untested=True) or {ALLOW_UNTESTED}=1, and check the result "
                    "with: pytest --pyargs torch_threadsafe_compile.stress"
                )
            else:
                continue
            if strict:
                raise UnsupportedPatchError(message)
            if self._is_news(message):
                warnings.warn(message, UnsupportedPatchWarning, stacklevel=4)

    def _is_news(self, message: str) -> bool:
        is_new = message not in self._warned
        self._warned.add(message)
        return is_new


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
