"""Settings that C++ keeps for the whole process, and that we cannot isolate (every release).

When two threads collide on one, it is reported once.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from .._mechanisms import settings
from .._mechanisms.edits import WrapFunction, hide_from_dynamo, module_subclass
from .._mechanisms.threads import single_threaded
from .._patch import Edit, Patch

# The setters in `torch._C`, and what each of them sets.
_SETTERS = {
    "_set_default_dtype": "the default dtype",
    "_set_default_tensor_type": "the default dtype",
    "_set_deterministic_algorithms": "deterministic mode",
    "_set_cudnn_allow_tf32": "the float32 precision",
    "_set_cublas_allow_tf32": "the float32 precision",
    "_set_float32_matmul_precision": "the float32 precision",
    "_set_fp32_precision_setter": "the float32 precision",
}
_PRECISIONS = (("cuda", "matmul"), ("cuda", "conv"), ("mkldnn", "matmul"))
# The functions whose kernel depends on the backends that an export switches off.
_USERS_OF_BACKENDS = {
    "torch.nn.functional": [f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)],
    "torch._VF": ["lstm", "gru", "rnn_tanh", "rnn_relu"],
}


def _noting(setting: str, read: Callable[[], object], *, shapes_graphs: bool) -> Any:
    def assign(setter: Callable[..., Any], _self: object, args: Any, kwargs: Any) -> Any:
        before = read()
        result = setter(*args, **kwargs)
        settings.note_assignment(setting, before, read(), shapes_graphs=shapes_graphs)
        return result

    hide_from_dynamo(assign, with_callees=True)
    return assign


def _assign_switch(setter: Callable[..., Any], switch: Any, args: Any, kwargs: Any) -> Any:
    """For `torch.backends.cudnn.benchmark = True` and the like."""
    backend = args[0]
    for name in ("enabled", "benchmark", "deterministic"):
        if vars(type(backend)).get(name) is switch:
            note = _noting(f"{backend.__name__}.{name}", switch.getter, shapes_graphs=False)
            return note(setter, switch, args, kwargs)
    return setter(*args, **kwargs)


def _precisions() -> dict[str, str]:
    read = sys.modules["torch"]._C._get_fp32_precision_getter
    return {".".join(key): read(*key) for key in _PRECISIONS}


def _plan(torch: ModuleType) -> list[Edit]:
    readers = {
        "the default dtype": torch.get_default_dtype,
        "deterministic mode": torch._C._get_deterministic_algorithms,
        "the float32 precision": _precisions,
    }
    edits: list[Edit] = [
        WrapFunction(torch._C, name, _noting(setting, readers[setting], shapes_graphs=True))
        for name, setting in _SETTERS.items()
    ]
    return [*edits, WrapFunction(torch.backends.ContextProp, "__set__", _assign_switch)]


def _reporting(name: str, base: type[ModuleType], exporter: threading.Thread) -> property:
    def look_up(module: ModuleType) -> Any:
        if (thread := threading.current_thread()) is not exporter:
            settings.report_collision(
                "export's backend switches",
                exporter.name,
                f"Thread {thread.name!r} called {name} while an export in thread {exporter.name!r} "
                "had cuDNN, mkldnn and NNPACK switched off, so it got a slower kernel that rounds "
                "differently.",
                "Export before such threads start, or in a process of its own.",
            )
        return vars(module)[name] if name in vars(module) else base.__getattr__(module, name)

    hide_from_dynamo(look_up, with_callees=True)
    return property(look_up, lambda module, value: vars(module).update({name: value}))


@contextlib.contextmanager
def _watching(switch_off: Callable[[], Any], _self: None, _args: Any, _kw: Any) -> Iterator[None]:
    with switch_off(), contextlib.ExitStack() as undo:
        for path, names in {} if single_threaded() else _USERS_OF_BACKENDS.items():
            module, exporter = sys.modules[path], threading.current_thread()
            base = type(module)
            undo.callback(setattr, module, "__class__", base)
            watchers = {name: _reporting(name, base, exporter) for name in names}
            module.__class__ = module_subclass(base, **watchers)
        yield


def _plan_export(trace: ModuleType) -> list[Edit]:
    return [WrapFunction(trace, "_ignore_backend_decomps", _watching)]


PATCHES = (
    Patch("shared_settings", "torch", _plan, needs=("thread_starts",)),
    Patch("export_backends", "torch.export._trace", _plan_export, needs=("export_turn",)),
)
