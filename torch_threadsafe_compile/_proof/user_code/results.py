"""Copy a result of any shape, and tell how two copies differ."""

import contextlib
import copy
import dataclasses
import enum
import inspect
import io
import reprlib
from collections import deque
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch

from .settings import Settings

Leaves = dict[str, Any]  # by path, such as "result['logits'][0]"
_SHOWN = 3
_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 200


def leaves_of(result: object) -> Leaves:
    """A copy, since the next call may overwrite a buffer, a gradient or a CUDA graph's output."""
    leaves: Leaves = {}
    seen: dict[int, tuple[str, object]] = {}  # holds each object, so that its id stays its own
    queue: deque[tuple[str, Any]] = deque([("result", result)])
    while queue:
        path, value = queue.popleft()
        if id(value) in seen:
            leaves[path] = f"the same object as {seen[id(value)][0]}"
        elif (parts := _parts(value := _without_numpy(value))) is None:
            leaves[path] = _copy(value)
        else:
            leaves[path] = type(value).__name__
            if parts and not isinstance(value, tuple):  # Python shares equal tuples as it likes
                seen[id(value)] = path, value
            queue.extend((path + step, part) for step, part in parts.items())
    return leaves


def differences(actual: Leaves, expected: Leaves, settings: Settings) -> str:
    """Return the first few, or an empty string."""
    found = [f"{path} is missing" for path in expected if path not in actual]
    found += [f"{path} is extra" for path in actual if path not in expected]
    for path, leaf in expected.items():
        if path in actual and (difference := _difference(actual[path], leaf, settings)):
            found.append(f"{path}: {difference}")
    if len(found) > _SHOWN:
        found[_SHOWN:] = [f"and {len(found) - _SHOWN} more"]
    return "\n".join(found)


def _without_numpy(value: Any) -> Any:
    if not type(value).__module__.startswith("numpy") or not hasattr(value, "__array_interface__"):
        return value
    try:
        return torch.tensor(value.copy())
    except (TypeError, ValueError, RuntimeError):  # strings, dates, objects
        return value.tolist()


def _parts(value: Any) -> dict[str, Any] | None:
    if isinstance(value, torch.Tensor):
        return _parts(value.unbind()) if value.is_nested else None
    if isinstance(value, Mapping):
        return {f"[{key!r}]": item for key, item in value.items()}
    if isinstance(value, list | tuple | deque):
        return {f"[{index}]": item for index, item in enumerate(value)}
    if isinstance(value, io.BytesIO | io.StringIO):
        return {".getvalue()": value.getvalue()}
    if isinstance(value, BaseException):
        return {".args": value.args}
    if isinstance(value, type | enum.Enum) or inspect.isroutine(value) or inspect.ismodule(value):
        return None
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if field.compare]
        return {f".{name}": getattr(value, name, None) for name in names}
    if _compares_by_identity(value) or isinstance(value, SimpleNamespace):
        # Such as a transformers cache, which `==` would compare by identity.
        state = object.__getstate__(value) if _has_attributes(value) else ()
        groups = state if isinstance(state, tuple) else (state,)  # the dict, and the slots
        if groups:
            return {f".{name}": item for group in groups if group for name, item in group.items()}
    return None


def _compares_by_identity(value: object) -> bool:
    return not any("__eq__" in vars(cls) for cls in type(value).__mro__[:-1])


def _has_attributes(value: object) -> bool:
    return hasattr(value, "__dict__") or hasattr(value, "__slots__")


def _copy(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.detach().clone()
    if inspect.isroutine(leaf):  # closures and bound methods are new in each call
        return getattr(leaf, "__qualname__", leaf)
    with contextlib.suppress(Exception):
        if (twin := copy.deepcopy(leaf)) == leaf:
            return twin
    return leaf


def _difference(actual: Any, expected: Any, settings: Settings) -> str:
    try:
        if type(actual) is type(expected) and isinstance(expected, float | complex):
            if actual != expected:
                # Most come from `item()`, so they get the tolerance of float32.
                rtol, atol = (1.3e-6, 1e-5) if settings.rtol is None else _tolerances(settings)
                torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)
        elif isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor):
            is_exact = not (expected.is_floating_point() or expected.is_complex())
            rtol, atol = (None, None) if is_exact else _tolerances(settings)
            torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)
        elif type(actual) is not type(expected) or not (actual is expected or actual == expected):
            return f"{_brief.repr(actual)} instead of {_brief.repr(expected)}"
    except AssertionError as error:
        return "\n  ".join(filter(None, str(error).splitlines()))
    except Exception as error:
        return f"cannot compare a {type(expected).__name__} ({error}). Return its contents instead."
    return ""


def _tolerances(settings: Settings) -> tuple[Any, Any]:
    return settings.rtol, settings.atol
