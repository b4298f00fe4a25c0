"""Copies of an `nn.Module` that share its tensors, for code that swaps those for a while.

A copy has its own attributes, parameter dicts and forward hooks, and so do its submodules. Methods,
closures and containers that the modules hold are bound to the copies. Where code still reaches an
original, as through a global or a helper object, the methods of `nn.Module` turn to `stand_in`.
So it gives the swapped weights as attributes, and from `parameters`, `buffers` and `state_dict`.
A forward hook gets the original as its `module`, unless it is bound to the model or reads
`_parameters`.
"""

import collections
import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from . import tasks
from .counters import log
from .edits import hide_from_dynamo
from .threads import after_fork, is_autograd_thread

_OWN_DICTS = {
    *("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"),
    *("_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs"),
    "_forward_hooks_always_called",
}
_CALLABLES = {FunctionType, MethodType, functools.partial}
_CONTAINERS = {list, tuple, set, dict, collections.OrderedDict, collections.defaultdict}
_LONGEST_SEARCHED = 4096  # a longer container holds data, and is not searched for modules
_ABSENT = object()
_Snapshot = tuple[dict[str, Any], dict[str, dict[Any, Any]]]
in_use: list["_Copies"] = []  # by all threads, the latest last
_write_lock = threading.Lock()


class _Copies:
    """The copies of one model, and the threads and pool tasks for which they stand in."""

    def __init__(self, modules: list[Any], keep_changes: bool) -> None:
        self.keep_changes, self.thread, self.users = keep_changes, threading.get_ident(), {_me()}
        self.made = {id(module): object.__new__(type(module)) for module in modules}
        self.originals = {id(self.made[id(module)]): module for module in modules}
        self._rebound = dict(self.made)
        self._searched: list[Any] = []  # kept alive, since `_rebound` goes by their ids
        self._containers: list[tuple[Any, Any, list[Any]]] = []  # original, copy, first items

    def fill(self, module: Any) -> _Snapshot:
        """Give the module's copy its attributes. Return those, and what its own dicts hold."""
        state = vars(self.made[id(module)])
        state.update(vars(module))
        for name, value in state.items():
            if name in _OWN_DICTS:
                state[name] = own = value.copy()
                if own and name == "_modules":
                    own.update({key: self.made.get(id(it), it) for key, it in own.items()})
                elif own and name.endswith("_hooks"):
                    own.update({key: self._hook(it, module) for key, it in own.items()})
            elif type(value) in _CALLABLES or id(value) in self.made:
                state[name] = self._rebind(value)
            elif type(value) in _CONTAINERS and (value or not self.keep_changes):
                own = self._rebind(value)
                is_shared = own is value and type(value) is not tuple
                state[name] = value.copy() if is_shared and not self.keep_changes else own
        return dict(state), {name: dict(state[name]) for name in _OWN_DICTS if state.get(name)}

    def _hook(self, hook: Any, module: Any) -> Any:
        """A hook that is not bound to the model gets the original, which it may use as a key."""
        if _holds_any(hook, self.made) or _needs_state(hook, module):
            return self._rebind(hook)
        compiler = sys.modules["torch"].compiler

        def with_original(copy: Any, *args: Any) -> Any:
            return hook(copy if compiler.is_dynamo_compiling() else module, *args)

        hide_from_dynamo(with_original)
        return with_original

    def _rebind(self, value: Any) -> Any:
        """Return the value with copies in place of the modules that it holds, if it holds any."""
        if id(value) in self._rebound or not (held := _held_by(value)):
            return self._rebound.get(id(value), value)
        self._rebound[id(value)] = value  # it may hold itself
        self._searched.append(value)
        now = list(map(self._rebind, held))
        if _are_same(now, held):
            return value
        rebound = self._rebound[id(value)] = _holding(value, now)
        if type(value) is FunctionType:
            vars(rebound).update({key: self._rebind(it) for key, it in vars(value).items()})
        elif type(value) in _CONTAINERS:
            self._containers.append((value, rebound, now))
        self.originals[id(rebound)] = value
        return rebound

    def write_back_containers(self) -> None:
        for original, copy, first in self._containers:
            if not _are_same(now := _items(copy), first):
                _refill(original, [self.originals.get(id(item), item) for item in now])


def _me() -> object:
    if tasks.here.task is None and is_autograd_thread():  # it serves all threads
        return threading.get_ident()
    return tasks.current().worker


def _mine() -> list[_Copies]:
    me = _me()
    return [copies for copies in in_use.copy() if me in copies.users]


def has_copies() -> bool:
    return bool(in_use and _mine())


def stand_in(module: Any) -> Any:
    """This thread's latest copy of the module, or else the module."""
    for copies in in_use.copy():
        if id(module) in copies.made and _me() in copies.users:
            module = copies.made[id(module)]
    return module


def holder_of(module: Any, name: str) -> Any:
    """Where to look up an attribute. The submodules of an original are originals too."""
    return module if name in vars(module).get("_modules", ()) else stand_in(module)


def assignee(module: Any, name: str, value: object) -> Any:
    """Where to assign an attribute. The original gets a plain one too, since hooks may read it."""
    original = module = stand_in(module)
    for copies in reversed(_mine()):
        if not copies.keep_changes:
            break
        original = copies.originals.get(id(original), original)
        if original is not module and _is_plain(name, value, vars(module)):
            vars(original)[name] = copies.originals.get(id(value), value)
    return module


def _is_plain(name: str, value: object, state: dict[str, Any]) -> bool:
    nn = sys.modules["torch"].nn
    return not (
        isinstance(value, (nn.Module, nn.Parameter, nn.Buffer))
        or name in _OWN_DICTS
        or any(name in state[kind] for kind in ("_parameters", "_buffers", "_modules"))
        or _is_derived(name, state)
    )


def share_with(task: tasks.Task) -> None:
    """Let a thread that is being started use the copies of this one."""
    for copies in in_use and _mine():
        copies.users.add(task)


def sharing(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let a pool task that is being submitted use the copies of this thread."""
    if not (shared := in_use and _mine()):
        return function

    def run(*args: Any, **kwargs: Any) -> Any:
        for copies in shared:
            copies.users.add(_me())
        return function(*args, **kwargs)

    return run


@contextlib.contextmanager
def copy_of(root: Any, *, keep_changes: bool) -> Iterator[Any]:
    """With `keep_changes`, what is assigned to a copy's attributes reaches the original at the end.

    Without it, all lists and other plain containers that the modules hold are copied too.
    """
    if not (modules := _copyable_modules(root)):
        yield root
        return
    copies = _Copies(modules, keep_changes)
    seen = list(map(copies.fill, modules))
    try:
        in_use.append(copies)
        yield stand_in(root)
    finally:
        if copies in in_use:
            in_use.remove(copies)
        if keep_changes:
            with _write_lock:
                copies.write_back_containers()
                for module, snapshot in zip(modules, seen, strict=True):
                    _write_back(module, copies, snapshot)


def keep_from_dynamo() -> None:
    hide_from_dynamo(stand_in, holder_of, assignee, _copyable_modules, with_callees=True)
    hide_from_dynamo(_Copies.__init__, _Copies.fill, with_callees=True)
    hide_from_dynamo(_Copies.write_back_containers, _write_back, sharing, with_callees=True)


def _copyable_modules(root: Any) -> list[Any]:
    modules = list(stand_in(root).modules())
    kinds = set(map(type, modules))
    return modules if all(map(_can_be_copied, kinds)) and not _needs_originals(modules) else []


def _can_be_copied(cls: type) -> bool:
    """Not if it keeps state outside its `__dict__`, or frees something when a copy goes."""
    torch = sys.modules["torch"]
    is_tied_down = (
        issubclass(cls, torch.jit.ScriptModule)
        or cls.__basicsize__ != torch.nn.Module.__basicsize__
        or hasattr(cls, "__del__")
        or cls.__module__.startswith("torch.distributed.fsdp")
    )
    if is_tied_down:
        _warn(cls.__name__)
    return not is_tied_down


def _needs_originals(modules: list[Any]) -> bool:
    """Whether a global or a helper object leads back to the model in a way that bypasses copies.

    Compiled code and `_parameters` use no method of `nn.Module`, and a key must be the very module.
    """
    ids = set(map(id, modules))
    is_compiled = any(
        vars(it).get("_compiled_call_impl") or "dynamo_ctx" in vars(it) for it in modules
    )
    for module in modules:
        for value, readers in _outside_references(module):
            if id(value) in ids or not ids.isdisjoint(map(id, _held_by(value))):
                is_key = isinstance(value, dict | set) and not ids.isdisjoint(map(id, list(value)))
                if is_compiled or is_key or any(map(_reads_dicts, readers)):
                    _warn(type(module).__name__)
                    return True
    return False


def _outside_references(module: Any) -> Iterator[tuple[Any, list[Any]]]:
    """The globals that `forward` names, and what helper objects hold, with the code using them."""
    if _is_torchs(type(module)):
        return
    torch = sys.modules["torch"]
    not_helpers = torch.nn.Module, torch.Tensor, type, ModuleType
    forward = inspect.unwrap(type(module).forward)
    scope = getattr(forward, "__globals__", {})
    yield from ((scope[name], [forward]) for name in _names_in(forward) if name in scope)
    for helper in list(vars(module).values()):
        kind = type(helper)
        is_rebound = kind in _CALLABLES or kind in _CONTAINERS
        is_helper = kind.__dictoffset__ and not is_rebound and not _is_torchs(kind)
        if is_helper and not isinstance(helper, not_helpers):
            readers = [forward, *vars(kind).values()]
            yield from ((value, readers) for value in list(vars(helper).values()))


def _is_torchs(defined: Any) -> bool:
    packages = ("torch.nn", "torch.ao", "torch.fx", "torch.export", "torch._")
    return str(getattr(defined, "__module__", "")).startswith(packages)


def _names_in(function: Any) -> frozenset[str]:
    code = getattr(function, "__code__", None) if type(function) in _CALLABLES else None
    return _names_in_code(code) if code else frozenset()


@functools.lru_cache(1024)
def _names_in_code(code: CodeType) -> frozenset[str]:
    inner = [_names_in_code(it) for it in code.co_consts if isinstance(it, CodeType)]
    return frozenset(code.co_names).union(*inner)


def _reads_dicts(function: Any) -> bool:
    return not _names_in(function).isdisjoint(("_parameters", "_buffers"))


@functools.cache
def _warn(name: str) -> None:
    log.warning(
        "A %s cannot be copied, so export and functional_call swap the weights of its model in "
        "place. Other threads must not use that model meanwhile.",
        name,
    )


def _holds_any(hook: Any, modules: dict[int, Any], depth: int = 4) -> bool:
    held = _held_by(hook) if depth and type(hook) in _CALLABLES else []
    return id(hook) in modules or any(_holds_any(it, modules, depth - 1) for it in held)


def _needs_state(hook: Any, module: Any) -> bool:
    """Whether the hook may use what only the copy has, and no method of the original leads to."""
    state, function = vars(module), getattr(hook, "func", hook)
    return (
        _is_torchs(function)
        or any(map(_reads_dicts, (function, type(function).__call__)))
        or any(_is_derived(name, state) for name in state)
    )


def _held_by(value: Any) -> list[Any]:
    kind = type(value)
    if kind in _CONTAINERS:
        return _items(value) if len(value) <= _LONGEST_SEARCHED else []
    if kind is MethodType:
        return [value.__func__, value.__self__]
    if kind is functools.partial:
        return [value.func, value.args, value.keywords]
    if kind is FunctionType:
        return [value.__defaults__, value.__kwdefaults__, *map(_contents, value.__closure__ or ())]
    return []


def _holding(value: Any, held: list[Any]) -> Any:
    """A copy of the value that holds these in place of `_held_by(value)`."""
    kind = type(value)
    copy: Any
    if kind is tuple:
        copy = tuple(held)
    elif kind in _CONTAINERS:
        (copy := value.copy()).clear()
        _refill(copy, held)
    elif kind is MethodType:
        copy = MethodType(*held)
    elif kind is functools.partial:
        copy = functools.partial(held[0], *held[1], **held[2])
        vars(copy).update(vars(value))
    else:
        cells = zip(value.__closure__ or (), held[2:], strict=True)
        closure = tuple(cell if new is _contents(cell) else CellType(new) for cell, new in cells)
        copy = FunctionType(value.__code__, value.__globals__, None, held[0], closure)
        copy.__kwdefaults__ = held[1]
    return copy


def _items(container: Any) -> list[Any]:
    """Those of a dict are its keys and values in turn."""
    if isinstance(container, dict):
        return [item for pair in list(container.items()) for item in pair]
    return list(container)


def _refill(container: Any, items: list[Any]) -> None:
    """Other threads may be reading it, so it is never emptied on the way."""
    if isinstance(container, list):
        container[:] = items
    elif isinstance(container, set):
        container.update(items)
        container.intersection_update(items)
    else:
        wanted = dict(zip(items[::2], items[1::2], strict=True))
        _take_over([*wanted, *container.keys() - wanted.keys()], wanted, container)


def _are_same(items: list[Any], others: list[Any]) -> bool:
    return list(map(id, items)) == list(map(id, others))


def _contents(cell: CellType) -> object:
    with contextlib.suppress(ValueError):  # it is empty
        return cell.cell_contents
    return None


def _write_back(module: Any, copies: _Copies, snapshot: _Snapshot) -> None:
    copy = copies.made[id(module)]
    state, (attributes, contents) = vars(copy), snapshot
    for name in _OWN_DICTS:
        now, before = state.get(name, {}), contents.get(name, {})
        # Hooks that two threads install in their first calls must not be installed twice.
        if (now or before) and vars(module)[name].keys() == before.keys():
            _take_over(_changed(now, before), now, vars(module)[name])
    changed = [name for name in _changed(state, attributes) if not _is_derived(name, state)]
    assigned = {it: copies.originals.get(id(state[it]), state[it]) for it in changed if it in state}
    _take_over(changed, assigned, vars(module))
    if type(copy) is getattr(type(module), "cls_to_become", None):  # it was a lazy module
        module.__class__ = type(copy)


def _changed(now: dict[Any, Any], before: dict[Any, Any]) -> list[Any]:
    assigned = [key for key, value in now.items() if value is not before.get(key, _ABSENT)]
    return [*assigned, *before.keys() - now.keys()]


def _take_over(keys: list[Any], source: dict[Any, Any], target: dict[Any, Any]) -> None:
    for key in keys:
        if key in source:
            target[key] = source[key]
        else:
            target.pop(key, None)


def _is_derived(name: str, state: dict[str, Any]) -> bool:
    """RNNs, `weight_norm` and the like keep what they made of the swapped weights in attributes."""
    sources = {f"{name}_orig", f"{name}_g"}
    return name.startswith("_flat_weight") or not sources.isdisjoint(state["_parameters"])


def _forget_other_threads() -> None:
    global _write_lock
    _write_lock = threading.Lock()
    in_use[:] = [copies for copies in in_use if copies.thread == threading.get_ident()]


after_fork(_forget_other_threads)
