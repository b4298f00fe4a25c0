"""The values of torch's config modules: Dynamo's, Inductor's, and the rest (every release).

On 2.11 they are plain globals, so one thread's `config.patch` or `dynamic=True` holds for all. From
2.12 they are context variables, so workers and autograd's threads miss what was set at start-up.
Now what the user's code assigns in the main thread is the default of every thread, and all other
changes stay in the thread that made them.
"""

import dis
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar, Token
from types import FrameType, ModuleType
from typing import Any

from .._mechanisms.edits import Actions, Layer, SetAttribute, WrapFunction, hide_from_dynamo
from .._mechanisms.global_lock import GLOBAL_LOCK
from .._mechanisms.inherited import Inherited
from .._mechanisms.threads import callers, module_of
from .._patch import Edit, Patch, require

_OPENERS, _CLOSERS = {"__enter__", "change"}, {"__exit__", "revert"}
_SCOPING_MODULES = ("torch.utils._config_module", "unittest.mock")


def _in_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def _is_plain_setter(frame: FrameType) -> bool:
    """One of serialization's. `set_default_mmap_options` is one only if its result is dropped."""
    if module_of(frame) != "torch.serialization" or not (caller := frame.f_back):
        return False
    ahead = filter(None, caller.f_code.co_code[caller.f_lasti + 2 :: 2])  # 0 is an inline cache
    return frame.f_code.co_name.startswith("set_") or (
        frame.f_code.co_name == "__init__" and next(ahead, 0) == dis.opmap["POP_TOP"]
    )


def _kind_of_write() -> str:
    """Torch makes scoped changes with plain assignments, so only the callers tell them apart."""
    function = ""
    for frame in callers():
        if (module := module_of(frame)) == "contextlib" or _is_plain_setter(frame):
            continue
        if module not in _SCOPING_MODULES:
            if function == "_set_raw_values":  # from 2.15, a scope that returns its own undoing
                return "opens"
            # `torch.use_deterministic_algorithms` and the like assign on the user's behalf.
            return "torch's" if module.startswith("torch.") or GLOBAL_LOCK.is_mine() else "lasting"
        if (function := frame.f_code.co_name) in _OPENERS | _CLOSERS:
            return "opens" if function in _OPENERS else "closes"
        if function == "__getattr__":  # a copy of a mutable default, for the user to add to
            return "copies"
        if function == "__delattr__":  # `mock.patch` ends with this, and then assigns
            return "torch's"
    return "lasting"


class _Setting:
    """A context variable with a default that can change. Only the main thread changes that."""

    def __init__(self, entry: Any, own: ContextVar[Any], unset: object) -> None:
        self.own, self.shared, self._unset = own, unset, unset
        self._default, self._open_in_main = entry.default, 0
        vars(self)["get"] = own.get  # warm calls read settings, and most are never assigned

    def share(self, value: object) -> None:
        if value is not self._unset:
            vars(self).pop("get", None)
        self.shared = value

    def get(self) -> Any:
        value = self.own.get()
        return self.shared if value is self._unset else value

    def set(self, value: object) -> Token[Any]:
        kind = _kind_of_write()
        if kind == "copies":
            self.share(value)
        elif _in_main_thread():
            self._follow_main(kind, value)
        if kind != "opens" and value is self._fallback() and self._defers_to_default(kind):
            value = self._unset  # a value of its own would hide later defaults
        return self._store(value)

    def _defers_to_default(self, kind: str) -> bool:
        return kind != "lasting" and not _in_main_thread()

    def reset(self, token: Token[Any]) -> None:
        self.own.reset(token)
        if _in_main_thread():
            self._follow_main("closes", self.own.get())

    def _follow_main(self, kind: str, value: object) -> None:
        # A scope that is older than the default takes the default with it as it closes.
        if kind == "lasting" or (kind == "closes" and not self._open_in_main):
            self.share(value)
            self._open_in_main = 0
        else:
            self._open_in_main += {"opens": 1, "closes": -1}.get(kind, 0)

    def _fallback(self) -> object:
        return self._default if self.shared is self._unset else self.shared

    def _store(self, value: object) -> Token[Any]:
        return self.own.set(value)


class _SettingSeenByAutograd(_Setting):
    """On 2.11 nothing else carries a scoped value into a backward pass on a GPU."""

    scoped: Inherited[dict[_Setting, object]]
    _ever_scoped = False

    def get(self) -> Any:
        if self._ever_scoped and self.own.get() is self._unset:
            return (self.scoped.peek() or {}).get(self, self.shared)
        return super().get()

    def _defers_to_default(self, kind: str) -> bool:
        """On this release, an assignment in an asyncio task holds for the rest of its thread."""
        return kind != "lasting" or _in_main_thread()

    def _store(self, value: object) -> Token[Any]:
        if value is self._unset or value is self.shared:
            (self.scoped.peek() or {}).pop(self, None)
        else:
            self._ever_scoped = True
            vars(self).pop("get", None)
            self.scoped.get()[self] = value
        return super()._store(value)


def _entries(config_module: ModuleType) -> Iterator[Any]:
    for module in list(sys.modules.values()):
        if issubclass(type(module), config_module.ConfigModule):
            yield from module._config.values()


def _plan_defaults(config_module: ModuleType, unset: object) -> list[Edit]:
    def adopt(entry: Any) -> None:
        if isinstance(own := entry.user_override, ContextVar):
            setting = _Setting(entry, own, unset)
            if _in_main_thread():
                setting.share(own.get())
            entry.user_override = setting

    def adopt_new(init: Callable[..., None], entry: Any, args: Any, kwargs: Any) -> None:
        init(*args, **kwargs)
        adopt(entry)

    def adopt_all() -> None:
        for entry in _entries(config_module):
            adopt(entry)

    def release_all() -> None:
        for entry in _entries(config_module):
            if isinstance(setting := entry.user_override, _Setting):
                if _in_main_thread():  # a worker may have made the copy that this thread added to
                    setting.own.set(setting.get())
                entry.user_override = setting.own

    return [
        Actions(adopt_all, release_all),
        WrapFunction(config_module._ConfigEntry, "__init__", adopt_new),
    ]


def _plan_per_thread(config_module: ModuleType, unset: object) -> list[Edit]:
    def setting_of(entry: Any) -> _Setting:
        if (setting := vars(entry).get("_setting")) is None:
            setting = _SettingSeenByAutograd(entry, ContextVar("config", default=unset), unset)
            setting.share(vars(entry).get("user_override", unset))
            setting = vars(entry).setdefault("_setting", setting)
        return setting  # type: ignore[no-any-return]

    def read(entry: Any) -> Any:
        try:
            return entry._setting.get()
        except AttributeError:
            return setting_of(entry).get()

    def write(entry: Any, value: object) -> None:
        setting_of(entry).set(value)

    def write_back() -> None:
        for entry in _entries(config_module):
            if setting := vars(entry).pop("_setting", None):
                vars(entry)["user_override"] = (
                    setting.get() if _in_main_thread() else setting.shared
                )

    def one_for_each_call(patch: Any) -> Any:
        """A patch that decorates a function keeps the old values of one call at a time."""
        patch = recreate.wrapped.__get__(patch)()
        config = inspect.getclosurevars(type(patch).__enter__).nonlocals.get("config")
        return config.patch(patch.changes) if isinstance(config, ModuleType) else patch

    recreate = Layer(config_module.ContextDecorator, "_recreate_cm", one_for_each_call)
    _SettingSeenByAutograd.scoped = Inherited(dict)
    hide_from_dynamo(read, write, one_for_each_call, with_callees=True)
    return [
        Actions(lambda: None, write_back),
        SetAttribute(config_module._ConfigEntry, "user_override", property(read, write)),
        recreate,
    ]


def _without_stale_cache(method: Callable[..., Any], config: Any, args: Any, kwargs: Any) -> Any:
    """Cache keys are made of these results, and a thread is not told when a default changes."""
    if "_is_dirty" in vars(config):  # to 2.12, one cache for all threads
        config._is_dirty = True
    elif not _in_main_thread():
        config._hash_dirty_var.set(True)
        config._get_dict_dirty_keys_var.set(None)
    return method(*args, **kwargs)


def _plan(_torch: ModuleType) -> list[Edit]:
    config_module = sys.modules["torch.utils._config_module"]
    unset = require(config_module, "_UNSET_SENTINEL")
    is_global = "user_override" in vars(require(config_module, "_ConfigEntry"))
    hide_from_dynamo(_Setting.get, _Setting.set, _Setting.reset, with_callees=True)
    return [
        *(_plan_per_thread if is_global else _plan_defaults)(config_module, unset),
        WrapFunction(config_module.ConfigModule, "get_hash", _without_stale_cache),
        WrapFunction(config_module.ConfigModule, "_get_dict", _without_stale_cache),
    ]


_RELIED_ON = ("torch.utils._config_module:ConfigModule",)
PATCH = Patch("config", "torch", _plan, emulates=True, depends_on=_RELIED_ON)
