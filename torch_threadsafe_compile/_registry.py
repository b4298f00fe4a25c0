"""Counts users, applies each patch when its module is imported, and removes them all again."""

import importlib
import sys
import threading
import warnings
from collections.abc import Sequence
from types import ModuleType
from typing import Literal, TypedDict

import wrapt

from ._patch import Edit, NotNeeded, Patch, Unsupported
from ._turn import TURNS


class PatchStatus(TypedDict):
    state: Literal["applied", "pending", "not needed", "unsupported", "disabled"]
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
        self._users = 0
        self._strict_users = 0
        self._hooked: set[str] = set()
        self._imported: dict[str, ModuleType] = {}
        self._outcomes: dict[str, PatchStatus] = {}
        self._edits: list[Edit] = []
        self._warned: set[str] = set()

    def add_user(self, strict: bool) -> None:
        self._watch_imports()
        with self._lock:
            self._users += 1
            try:
                self._apply_ready()
                self._report(strict)
            except BaseException:
                self.remove_user()
                raise
            self._strict_users += strict

    def remove_user(self, strict: bool = False) -> None:
        with self._lock:
            self._users = max(self._users - 1, 0)
            self._strict_users = max(min(self._strict_users - strict, self._users), 0)
            self.remove_unused()

    def remove_unused(self) -> None:
        """Undo everything if nobody wants it. A trace under way calls this again as it ends."""
        with self._lock:
            if not self._users:
                TURNS.run_if_idle(self._undo)

    def status(self) -> dict[str, PatchStatus]:
        if self._users:
            self._watch_imports()
        with self._lock:
            return {patch.name: self._status_of(patch) for patch in self._patches}

    def _status_of(self, patch: Patch) -> PatchStatus:
        outcome = self._outcomes.get(patch.name)
        if self._users:
            if outcome:
                return outcome.copy()
            return {"state": "pending", "reason": f"{patch.module} is not imported yet"}
        if outcome and outcome["state"] == "applied":
            return {"state": "applied", "reason": "until the trace or compile under way ends"}
        return {"state": "disabled", "reason": "enable() is not in force"}

    def _watch_imports(self) -> None:
        for name in dict.fromkeys(patch.module for patch in self._patches):
            if name in sys.modules and name not in self._imported:
                # Waits if another thread is half way through the module, which a hook would not.
                # It also catches an import that had begun, unseen, when the hook was set.
                self._on_import(importlib.import_module(name))
            if name not in self._hooked and name not in self._imported:
                # A hook cannot be withdrawn, so there is one for good. A twin would be harmless.
                wrapt.register_post_import_hook(self._on_import, name)
                self._hooked.add(name)

    def _on_import(self, module: ModuleType) -> None:
        with self._lock:
            self._imported[module.__name__] = module
            if self._users:
                self._apply_ready()
                self._report(self._strict_users > 0)

    def _apply_ready(self) -> None:
        for patch in self._patches:
            if patch.module in self._imported and patch.name not in self._outcomes:
                self._outcomes[patch.name] = self._apply(patch)

    def _apply(self, patch: Patch) -> PatchStatus:
        try:
            edits = patch.plan(self._imported[patch.module])
        except NotNeeded as reason:
            return {"state": "not needed", "reason": str(reason)}
        except Unsupported as reason:
            return {"state": "unsupported", "reason": str(reason)}
        except Exception as error:  # a release can differ in ways that no check foresaw
            return {"state": "unsupported", "reason": f"{type(error).__name__}: {error}"}
        for edit in edits:
            edit.apply()
            self._edits.append(edit)
        return {"state": "applied", "reason": ""}

    def _undo(self) -> None:
        while self._edits:
            self._edits.pop().undo()
        self._outcomes.clear()

    def _report(self, strict: bool) -> None:
        for name, outcome in list(self._outcomes.items()):
            if outcome["state"] != "unsupported":
                continue
            version = getattr(sys.modules.get("torch"), "__version__", "(not imported)")
            message = (
                f"torch_threadsafe_compile: patch {name} cannot apply to torch {version}: "
                f"{outcome['reason']}. The state that it covers stays shared between threads. "
                "Upgrade torch-threadsafe-compile, or use a torch release that it lists."
            )
            if strict:
                raise UnsupportedPatchError(message)
            if name not in self._warned:
                self._warned.add(name)
                warnings.warn(message, UnsupportedPatchWarning, stacklevel=4)
