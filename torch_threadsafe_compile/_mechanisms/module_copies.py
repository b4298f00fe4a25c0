"""Copies of an `nn.Module` that share its tensors, for code that swaps those for a while.

A copy has its own attributes, parameter dicts and forward hooks, and so do its submodules. Methods
and closures that the modules hold are bound to the copies. Where code still reaches an original, as
through a global, `stand_in` finds the copy to read its weights from.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

from .edits import hide_from_dynamo
from .patient_lock import log
from .threads import after_fork

_OWN_DICTS = {
    *("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"),
    *("_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs"),
    "_forward_hooks_always_called",
}
_CALLABLES = {FunctionType, MethodType, functools.partial}
_ABSENT = object()
_Snapshot = tuple[dict[str, Any], dict[str, dict[Any, Any]]]
# For each thread that has copies in use: the copy of each module, by the id of the module.
in_use: dict[int, dict[int, Any]] = {}
_write_lock = threading.Lock()


def stand_in(module: Any) -> Any:
    """This thread's latest copy of the module, or else the module."""
    copies = in_use.get(threading.get_ident(), {})
    while id(module) in copies:
        module = copies[id(module)]
    return module


@contextlib.contextmanager
def copy_of(root: Any, *, keep_changes: bool) -> Iterator[Any]:
    """With `keep_changes`, what is assigned to a copy's attributes reaches the original at the end.

    Without it, the lists and other plain containers that the modules hold are copied too.
    """
    if not (modules := _copyable_modules(root)):
        yield root
        return
    made: dict[int, Any] = {id(module): object.__new__(type(module)) for module in modules}
    me = threading.get_ident()
    outer = in_use.get(me, {})
    in_use[me] = outer | made
    try:
        seen = {id(module): _fill(module, made, not keep_changes) for module in modules}
        try:
            yield stand_in(root)
        finally:
            if keep_changes:
                with _write_lock:
                    for module in modules:
                        _write_back(module, made[id(module)], seen[id(module)])
    finally:
        if outer:
            in_use[me] = outer
        else:
            del in_use[me]


def keep_from_dynamo() -> None:
    hide_from_dynamo(stand_in, _copyable_modules, _fill, _write_back, with_callees=True)


def _copyable_modules(root: Any) -> list[Any]:
    modules = list(stand_in(root).modules())
    return modules if all(_can_be_copied(type(module)) for module in modules) else []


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


@functools.cache
def _warn(name: str) -> None:
    log.warning(
        "A %s cannot be copied, so export and functional_call swap the weights of its model in "
        "place. Other threads must not use that model meanwhile.",
        name,
    )


def _fill(module: Any, made: dict[int, Any], with_containers: bool) -> _Snapshot:
    """Give the module's copy its attributes. Return those, and what each of its own dicts holds."""
    state = vars(made[id(module)])
    state.update(vars(module))
    for name, value in state.items():
        if name in _OWN_DICTS:
            state[name] = own = value.copy()
            if own and name not in ("_parameters", "_buffers"):
                own.update({key: _rebind(item, made) for key, item in own.items()})
        elif type(value) in _CALLABLES:
            state[name] = _rebind(value, made)
        elif with_containers and type(value) in (list, tuple, set):
            state[name] = type(value)(_rebind(item, made) for item in list(value))
        elif with_containers and type(value) is dict:
            state[name] = {key: _rebind(item, made) for key, item in value.copy().items()}
    return dict(state), {name: dict(state[name]) for name in _OWN_DICTS if state.get(name)}


def _rebind(value: Any, made: dict[int, Any]) -> Any:
    """Return the callable with copies in place of the modules that it holds, if it holds any."""
    if id(value) in made or type(value) not in _CALLABLES:
        return made.get(id(value), value)
    made[id(value)] = value  # a closure may hold itself
    if isinstance(value, MethodType):
        held = [value.__func__, value.__self__]
    elif isinstance(value, functools.partial):
        held = [value.func, *value.args]
    else:
        held = [_contents(cell) for cell in value.__closure__ or ()]
    now = [_rebind(item, made) for item in held]
    if all(new is old for new, old in zip(now, held, strict=True)):
        return value
    rebound: Any
    if isinstance(value, MethodType):
        rebound = MethodType(*now)
    elif isinstance(value, functools.partial):
        rebound = functools.partial(now[0], *now[1:], **value.keywords)
        vars(rebound).update(vars(value))
    else:
        cells = zip(value.__closure__, held, now, strict=True)
        closure = tuple(cell if new is old else CellType(new) for cell, old, new in cells)
        rebound = FunctionType(value.__code__, value.__globals__, None, value.__defaults__, closure)
        rebound.__kwdefaults__ = value.__kwdefaults__
        vars(rebound).update({key: _rebind(it, made) for key, it in vars(value).items()})
    made[id(value)] = rebound
    return rebound


def _contents(cell: CellType) -> object:
    with contextlib.suppress(ValueError):  # it is empty
        return cell.cell_contents
    return None


def _write_back(module: Any, copy: Any, snapshot: _Snapshot) -> None:
    state, (attributes, contents) = vars(copy), snapshot
    for name in _OWN_DICTS:
        now, before = state.get(name, {}), contents.get(name, {})
        # Hooks that two threads install in their first calls must not be installed twice.
        if (now or before) and vars(module)[name].keys() == before.keys():
            _take_over(_changed(now, before), now, vars(module)[name])
    changed = [name for name in _changed(state, attributes) if not _is_derived(name, state)]
    _take_over(changed, state, vars(module))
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
    for thread in in_use.keys() - {threading.get_ident()}:
        del in_use[thread]


after_fork(_forget_other_threads)
