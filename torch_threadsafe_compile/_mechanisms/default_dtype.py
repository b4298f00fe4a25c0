"""A default dtype for one thread. The one that torch has in C++, for all threads, stays as it is.

Inside the block, `torch.set_default_dtype` and `get_default_dtype` act on a value of this thread's,
and a function mode gives that dtype to every result that would have taken the default.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from .edits import FunctionWrapper
from .overlay import pop_overlay, push_overlay

# These are told the dtype at once: most draw random numbers, or may be large.
_FLOAT_FACTORIES = {"empty", "zeros", "ones", "rand", "randn", "normal"}
# The arguments of these decide between a float and an int, and their dtypes do not count.
_SCALAR_FACTORIES = {
    *("arange", "range", "linspace", "logspace", "full", "eye", "scalar_tensor"),
    *("empty_strided", "empty_permuted", "fft_fftfreq", "fft_rfftfreq"),
    *(f"{name}_window" for name in ("bartlett", "blackman", "hamming", "hann", "kaiser")),
}
_CONVERSIONS = {"float", "double", "cfloat", "cdouble", "type"}
# These keep the dtype of an array, and give the default to Python's floats.
_DATA_FACTORIES = {
    *("tensor", "as_tensor", "asarray", "nested_tensor"),
    *(f"sparse_{name}_tensor" for name in ("coo", "csr", "csc", "bsr", "bsc", "compressed")),
}


class _Wrapper(FunctionWrapper):
    # Dynamo fails on an object whose `__dict__` is that of a class, as `finfo` is.
    __dict__ = property(lambda _self: {})  # type: ignore[assignment]


class _Here(threading.local):
    dtype: Any = None


_here = _Here()


@contextlib.contextmanager
def own_default_dtype() -> Iterator[None]:
    """Keep changes of the default dtype in this thread, and drop them at the end of the block."""
    if _here.dtype is not None:
        yield
        return
    torch = sys.modules["torch"]
    with contextlib.ExitStack() as stack:
        wrappers = {"get_default_dtype": _get, "set_default_dtype": _set, "finfo": _finfo}
        for name, wrapper in wrappers.items():
            # An import inside the block may keep this for good, as Dynamo's does in its tables.
            # So it compares equal to torch's function, and acts like it outside the block.
            function = _Wrapper(getattr(torch, name), wrapper)
            push_overlay(torch, name, function)
            stack.callback(pop_overlay, torch, name, function)
        # `object.__init__` refuses arguments once the class has an `__init__`.
        push_overlay(
            torch.Tensor, "__init__", _convert_legacy_tensor, otherwise=lambda *_, **__: None
        )
        stack.callback(pop_overlay, torch.Tensor, "__init__", _convert_legacy_tensor)
        stack.enter_context(_mode_class()())
        stack.callback(setattr, _here, "dtype", None)
        _here.dtype = torch.get_default_dtype()
        yield


def _get(get_shared: Callable[..., Any], _self: object, _args: Any, _kwargs: Any) -> Any:
    return _here.dtype or get_shared()


def _finfo(finfo: Callable[..., Any], _self: object, args: Any, kwargs: Any) -> Any:
    return finfo(*args, **kwargs) if args or kwargs or not _here.dtype else finfo(_here.dtype)


def _set(set_shared: Callable[..., Any], _self: object, args: Any, kwargs: Any) -> None:
    torch, dtype = sys.modules["torch"], args[0] if args else kwargs.get("d")
    is_valid = dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    if _here.dtype is not None and is_valid:
        _here.dtype = dtype
    else:
        set_shared(*args, **kwargs)


@functools.cache
def _mode_class() -> type:
    def handle(_mode: object, function: Any, _types: Any, args: Any = (), kw: Any = None) -> Any:
        return _call(function, args, kw or {})

    base = sys.modules["torch"].overrides.TorchFunctionMode
    return type("DefaultDtypeMode", (base,), {"__torch_function__": handle})


def _convert_legacy_tensor(tensor: Any, *args: Any, **_kwargs: Any) -> None:
    """`torch.Tensor(2, 3)` and `torch.Tensor([0.5])` take the default too, and bypass modes."""
    torch = sys.modules["torch"]
    data = args[0] if args else 0
    if type(tensor) is not torch.Tensor or torch.is_tensor(data) or torch.is_storage(data):
        return
    if tensor.dtype is not _here.dtype:
        is_size = isinstance(data, torch.Size) or not hasattr(data, "__len__")
        values = tensor if is_size else data
        tensor.data = torch.asarray(values, dtype=_here.dtype, device=tensor.device, copy=True)


def _call(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    torch = sys.modules["torch"]
    mine, shared = _here.dtype, torch._C.get_default_dtype()
    if mine in (None, shared) or kwargs.get("dtype") or kwargs.get("out") is not None:
        return function(*args, **kwargs)
    name = _name_of(function)
    values = _leaves([*args, *kwargs.values()])
    has_own_dtype = True in [_decides_dtype(value, name in _DATA_FACTORIES) for value in values]
    if name in _FLOAT_FACTORIES and not has_own_dtype:
        return function(*args, **kwargs | {"dtype": mine})
    result = function(*args, **kwargs)
    if (has_own_dtype and name not in _SCALAR_FACTORIES) or not isinstance(result, torch.Tensor):
        return mine if name == "result_type" and result is shared and not has_own_dtype else result
    if result.dtype not in (shared, _to_complex(shared)):
        return result
    # Converting the result would round differently, so the call is made again.
    if name in _SCALAR_FACTORIES or name in _DATA_FACTORIES:
        dtype = _to_complex(mine) if result.is_complex() else mine
        return function(*args, **kwargs | {"dtype": dtype})
    return result if name in _CONVERSIONS else _promoted(function, args, kwargs)


def _name_of(function: Callable[..., Any]) -> str:
    return str(getattr(function, "__name__", "")).partition(".")[0]  # without an aten op's overload


def _to_complex(dtype: Any) -> Any:
    return dtype.to_complex()


for _untraceable in (_name_of, _to_complex):  # a compile inside the block traces the mode
    vars(_untraceable)["_dynamo_marked_constant"] = True


def _promoted(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Make a call in which integers become floats, such as a division, as type promotion would."""
    torch = sys.modules["torch"]
    first = 1 if function is torch.where else 0  # its condition stays a bool
    has_tensors = any(map(torch.is_tensor, [*args[first:], *kwargs.values()]))

    def promote(value: Any) -> Any:
        if torch.is_tensor(value):
            is_condition = _name_of(function) == "where" and value.dtype is torch.bool
            return value if is_condition else value.to(_here.dtype)
        is_operand = not has_tensors and isinstance(value, int | float)
        return torch.tensor(value, dtype=_here.dtype, device="cpu") if is_operand else value

    return function(*map(promote, args), **{key: promote(it) for key, it in kwargs.items()})


def _leaves(value: Any) -> list[Any]:
    is_nested = isinstance(value, (list, tuple))
    return [leaf for item in value for leaf in _leaves(item)] if is_nested else [value]


def _decides_dtype(value: Any, is_data: bool) -> bool:
    """Whether it is a dtype, or an array of torch's or NumPy's that holds more than integers."""
    torch = sys.modules["torch"]
    if isinstance(value, torch.Tensor):
        return bool(value.is_floating_point() or value.is_complex() or value.is_quantized)
    kind = getattr(getattr(value, "dtype", None), "kind", None)
    is_number = not is_data and not hasattr(value, "__len__")  # NumPy's count as Python's
    return isinstance(value, torch.dtype) or (kind in ("f", "c") and not is_number)
