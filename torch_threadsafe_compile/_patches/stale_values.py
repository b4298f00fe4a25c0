"""The values that Dynamo reads once to trace and again to build guards (every release).

If another thread changes one in between, the graph has the old value and the guard the new, and all
later calls are wrong. Each value is now noted as it is traced. If a guard would be built from a
value that differs in what that guard checks, the compile starts again.
"""

import collections
import contextlib
import re
import sys
import threading
import types
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from .._mechanisms.edits import WrapFunction
from .._mechanisms.restarts import refresh_cells, watching
from .._mechanisms.threads import SoleThread, is_within
from .._patch import Edit, Patch, require

# A subclass may override `__iter__`, and Dynamo goes by the base class.
_ORDERED = (collections.OrderedDict, dict, list, tuple, collections.deque)
_VIEWS: tuple[type, ...] = (types.MappingProxyType, type({}.keys()))
_SCALARS = (bool, int, float, str)
_DYNAMOS_GLOBAL = re.compile(r"G\['__(?!import_)")  # it removes them when a trace ends early


class _Snapshot(NamedTuple):
    """A value, with a copy of what can change in it in place."""

    value: Any
    kind: type
    state: Any


def _look_at(value: Any) -> _Snapshot:
    kind, torch = type(value), sys.modules["torch"]
    state: object = None
    if issubclass(kind, _ORDERED):
        state = tuple(next(base for base in _ORDERED if issubclass(kind, base)).__iter__(value))
    elif issubclass(kind, (set, frozenset)):
        state = frozenset(value)
    elif issubclass(kind, _VIEWS):
        state = tuple(value)
    elif kind is types.FunctionType:
        state = value.__code__
    elif issubclass(kind, torch.Tensor):
        with torch._C.DisableTorchFunction():
            state = value.dtype, value.device, value.requires_grad
    return _Snapshot(value, kind, state)


def _equal(one: Any, other: Any) -> bool:
    with contextlib.suppress(Exception):  # tensors, as keys or in a list, have no truth value
        return one is other or bool(one == other or (one != one and other != other))
    return False


def _same_object(then: _Snapshot, now: _Snapshot) -> bool:
    return then.value is now.value


def _same_type(then: _Snapshot, now: _Snapshot) -> bool:
    return then.kind is now.kind


def _same_state(then: _Snapshot, now: _Snapshot) -> bool:
    return then.kind is now.kind and _equal(then.state, now.state)


def _same_value(then: _Snapshot, now: _Snapshot) -> bool:
    return _same_state(then, now) and _equal(then.value, now.value)


def _same_code(then: _Snapshot, now: _Snapshot) -> bool:
    return then.state is now.state if then.kind is types.FunctionType else then.value is now.value


def _same_length(then: _Snapshot, now: _Snapshot) -> bool:
    return then.kind is now.kind and len(then.state or ()) == len(now.state or ())


def _same_keys(then: _Snapshot, now: _Snapshot) -> bool:
    return _same_state(then, now) or _equal(_users_keys(then), _users_keys(now))


def _users_keys(snapshot: _Snapshot) -> list[object]:
    """The backend's imports add classes of torch's to registries, such as pytree's."""
    keys = snapshot.state or ()
    return [k for k in keys if not (isinstance(k, type) and is_within(k.__module__, ("torch",)))]


# What each kind of guard takes from the value that it finds. The other kinds, like a tensor's
# sizes, carry what was traced: after a change they fail at once, which also starts a new attempt.
_COMPARISONS = {
    kind: same
    for same, kinds in {
        _same_object: "ID_MATCH BUILTIN_MATCH CLASS_MATCH FUNCTION_MATCH MODULE_MATCH NN_MODULE",
        _same_type: "TYPE_MATCH",
        _same_state: "TENSOR_MATCH",
        _same_value: "CONSTANT_MATCH CONSTANT_SUBCLASS_MATCH EQUALS_MATCH BOOL_MATCH NONE_MATCH",
        _same_code: "CLOSURE_MATCH",
        _same_length: "SEQUENCE_LENGTH EMPTY_NN_MODULE_HOOKS_DICT",
        _same_keys: "DICT_KEYS_MATCH DICT_VERSION MAPPING_KEYS_CHECK "
        "ORDERED_DICT_KEYS_MATCH ORDERED_DICT_ORDER_MATCH",
    }.items()
    for kind in kinds.split()
}


class _Trace:
    """What one trace has read, by the expression that reaches it, such as `L['self'].training`."""

    def __init__(self) -> None:
        self.snapshots: dict[str, list[_Snapshot]] = {}
        self.has_attribute: dict[tuple[str, str], bool] = {}
        self.guards: list[Any] = []
        self.scope: dict[str, Any] = {}
        self.is_guarded = False

    def note(self, name: str, value: object) -> _Snapshot | None:
        snapshots = self.snapshots.setdefault(name, [])
        if snapshots and snapshots[-1].value is value:
            return None
        snapshots.append(_look_at(value))
        return snapshots[-1]

    def note_guard(self, guard: Any) -> None:
        """Dynamo also guards values that it reads without making a variable of them."""
        self.guards.append(guard)
        kind, source, attribute = _parts_of(guard)
        with contextlib.suppress(Exception):  # it cannot be reached before the guards are built
            if (name := _name_of(source)) not in self.snapshots and (
                attribute or kind in _COMPARISONS
            ):
                self.note(name, self.read(source))
            if attribute:
                found = hasattr(self.snapshots[name][-1].value, attribute)
                self.has_attribute.setdefault((name, attribute), found)

    def forget(self, changed: object) -> None:
        """Dynamo itself has changed this object, or what it holds."""
        roots = [
            name for name, snapshots in self.snapshots.items() if snapshots[-1].value is changed
        ]
        for name in [name for name in self.snapshots if any(root in name for root in roots)]:
            del self.snapshots[name]
        self.has_attribute = {k: v for k, v in self.has_attribute.items() if k[0] in self.snapshots}

    def read(self, source: Any) -> Any:
        helpers = sys.modules["torch._dynamo.guards"]._get_closure_vars()
        with sys.modules["torch"]._C.DisableTorchFunction():
            return eval(_name_of(source), self.scope, helpers)

    def change_under(self, guard: Any, read: Callable[[Any], Any]) -> str | None:
        kind, source, attribute = _parts_of(guard)
        if (name := _name_of(source)) not in self.snapshots:
            return None
        try:
            value = read(source)
        except (LookupError, AttributeError, TypeError, ValueError):
            return None if _DYNAMOS_GLOBAL.search(name) else f"{name} is gone"
        if (had := self.has_attribute.get((name, attribute))) is not None:
            return None if hasattr(value, attribute) == had else f"{name}.{attribute} came or went"
        # Inductor's freezing may itself put these in the place of parameters.
        if (same := _COMPARISONS.get(kind)) and type(value).__name__ != "ErasedTensor":
            now = _look_at(value)
            return (
                None if all(same(then, now) for then in self.snapshots[name]) else f"{name} changed"
            )
        return None


def _name_of(source: Any) -> str:
    name: str = source.name() if callable(source.name) else source.name  # a method on 2.9
    return name


def _parts_of(guard: Any) -> tuple[str, Any, str]:
    """Its kind, the source of the value that it checks, and the attribute that it looks for."""
    kind, source = guard.inner_create_fn().__name__, guard.originating_source
    if kind != "HASATTR":
        return kind, source, ""
    if keywords := getattr(guard.create_fn, "keywords", None):
        return kind, source, keywords["attr"]
    # Up to 2.11 the source names the attribute, and may have a wrapper that marks a module.
    for named in (source, source.base):
        if hasattr(named, "member") and _name_of(named) == _name_of(source):
            return kind, named.base, named.member
    return kind, source, ""


class _Attempt:
    """One attempt at a frame. Dynamo may trace the frame several times in it."""

    def __init__(self) -> None:
        self.sole_thread = SoleThread()
        self.traces: dict[object, _Trace] = collections.defaultdict(_Trace)  # by tracing context
        self.change: str | None = None
        self._outer, _current.attempt = _current.attempt, self

    def end(self) -> str | None:
        _current.attempt = self._outer
        if self.change or self.sole_thread.is_still_alone() or not self.traces:
            return self.change
        if any(trace.is_guarded for trace in self.traces.values()):
            return None
        *_, last = self.traces.values()
        # It ended early, perhaps over values that never existed together.
        return next(filter(None, (last.change_under(g, last.read) for g in last.guards)), None)


class _Current(threading.local):
    attempt: _Attempt | None = None


_current = _Current()


def _trace() -> _Trace | None:
    context = sys.modules["torch._guards"].TracingContext.try_get()
    return _current.attempt.traces[context] if _current.attempt and context else None


def _on_frame(compile_frame: Callable[..., Any], _self: None, args: Any, kwargs: Any) -> Any:
    def refresh() -> None:
        if _current.attempt and not _current.attempt.sole_thread.is_still_alone() and len(args) > 4:
            code, _globals, locals_, _builtins, closure, *_ = args
            refresh_cells(code, locals_, closure)

    refresh()
    output = compile_frame(*args, **kwargs)
    refresh()  # for the guards
    return output


def _on_variable(build: Callable[..., Any], builder: Any, args: Any, kwargs: Any) -> Any:
    if not (trace := _trace()):
        return build(*args, **kwargs)
    if not trace.scope:
        trace.scope = {"L": builder.tx.output.local_scope, "G": builder.tx.output.global_scope}
    name = builder.name
    before = trace.note(name, *args, **kwargs)
    variable = build(*args, **kwargs)
    # Dynamo went through the value somewhere between our two looks.
    if before and before.state is not None and not _same_state(before, now := _look_at(before[0])):
        trace.snapshots.setdefault(name, []).append(now)
    return variable


def _on_lazy_variable(init: Callable[..., None], cache: Any, args: Any, kwargs: Any) -> None:
    """Dynamo may guard the type of a scalar without ever building its variable."""
    init(*args, **kwargs)
    if type(cache.value) in _SCALARS and cache.source and (trace := _trace()):
        trace.note(_name_of(cache.source), cache.value)


def _on_new_guard(add: Callable[..., None], _guards: object, args: Any, kwargs: Any) -> None:
    if (
        _current.attempt
        and not _current.attempt.sole_thread.is_still_alone()
        and (trace := _trace())
    ):
        trace.note_guard(args[0])
    add(*args, **kwargs | {"skip": kwargs.get("skip", 0) + 1})  # for the guard's stack


def _on_build(create: Callable[..., Any], guard: Any, args: Any, kwargs: Any) -> Any:
    attempt, (builder,) = _current.attempt, args
    trace = _trace_of(builder.check_fn_manager.output_graph)
    if not (attempt and trace) or attempt.sole_thread.is_still_alone():
        return create(*args, **kwargs)

    def fetch(source: Any) -> Any:
        return builder.get(source.name() if callable(source.name) else source)

    # The builder keeps what it has fetched, but a container can still change in place.
    if not (change := trace.change_under(guard, fetch)):
        result = create(*args, **kwargs)
        if not (change := trace.change_under(guard, fetch)):
            return result
    attempt.change = change
    raise RuntimeError(f"{change} during the compile")


def _on_all_guards(init: Callable[..., None], _manager: object, args: Any, kwargs: Any) -> None:
    init(*args, **kwargs)
    if trace := _trace_of(args[1] if len(args) > 1 else kwargs["output_graph"]):
        trace.is_guarded = True


def _trace_of(output_graph: object) -> _Trace | None:
    context = getattr(output_graph, "tracing_context", None)
    return _current.attempt.traces.get(context) if _current.attempt else None


def _on_lazy_module(initialize: Callable[..., None], _self: None, args: Any, kwargs: Any) -> None:
    is_new = hasattr(args[1], "_initialize_hook")
    try:
        initialize(*args, **kwargs)
    finally:
        if is_new and (trace := _trace()):
            trace.forget(args[1])


def _on_optimizer(install: Callable[..., None], variable: Any, args: Any, kwargs: Any) -> None:
    """Dynamo has just run the optimizer's own code to fill in its state."""
    if trace := _trace():
        trace.forget(variable.value.state)
    install(*args, **kwargs)


def _plan(_dynamo: ModuleType) -> list[Edit]:
    require(sys.modules["torch._dynamo.guards"], "_get_closure_vars")

    def wrap(module: str, path: str, wrapper: Callable[..., Any]) -> Edit:
        cls, _, name = path.rpartition(".")
        owner = sys.modules[f"torch.{module}"]
        return WrapFunction(require(owner, cls) if cls else owner, name, wrapper)

    return [
        wrap("_dynamo.convert_frame", "compile_frame", _on_frame),
        wrap("_dynamo.variables.builder", "VariableBuilder.__call__", _on_variable),
        wrap("_dynamo.variables.lazy", "LazyCache.__init__", _on_lazy_variable),
        wrap("_guards", "GuardsSet.add", _on_new_guard),
        wrap("_guards", "Guard.create", _on_build),
        wrap("_dynamo.guards", "CheckFunctionManager.__init__", _on_all_guards),
        wrap("_dynamo.variables.nn_module", "initialize_lazy_module", _on_lazy_module),
        wrap(
            "_dynamo.variables.optimizer",
            "OptimizerVariable.map_sources_and_install_guards",
            _on_optimizer,
        ),
        watching(lambda: _Attempt().end),
    ]


_RELIED_ON = ("torch._dynamo.guards:GuardBuilder",)
PATCH = Patch(
    "stale_values",
    "torch._dynamo",
    _plan,
    emulates=True,
    depends_on=_RELIED_ON,
    needs=("restarts",),
)
