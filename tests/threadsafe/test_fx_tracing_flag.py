import pytest
import torch
from torch.fx._symbolic_trace import is_fx_symbolic_tracing

import torch_threadsafe_compile as library
from tests.harness import Gate, beside
from torch_threadsafe_compile._proof.races.support import FX_ERROR, X, traced_modules

from .support import fresh


@fresh
def test_functions_compiled_before_enable_are_covered():
    gate, compiled = Gate(), torch.compile(lambda x: x * 3, backend="eager")
    compiled(X)
    library.enable()
    _, result = beside(gate, lambda: traced_modules(gate.park), lambda: compiled(X))
    assert torch.equal(result, X * 3)


@fresh
def test_tracing_a_compiled_function_in_the_same_thread_still_raises():
    library.enable()
    compiled = torch.compile(lambda x: x * 3, backend="eager")
    with pytest.raises(RuntimeError, match=FX_ERROR):
        torch.fx.symbolic_trace(lambda x: compiled(x))
    assert torch.equal(compiled(X), X * 3)


@fresh
def test_the_flag_survives_nesting_and_exceptions():
    library.enable()
    seen = []

    def nest():
        traced_modules()
        seen.append(is_fx_symbolic_tracing())
        with pytest.raises(ZeroDivisionError):
            traced_modules(lambda: 1 / 0)
        seen.append(is_fx_symbolic_tracing())

    assert traced_modules(nest) == ["first", "second"]
    assert seen == [True, True]
    assert is_fx_symbolic_tracing() is False


@fresh
def test_eager_cond_in_another_thread_leaves_a_trace_its_flag():
    from torch._higher_order_ops.utils import _set_compilation_env

    library.enable()
    gate, environment = Gate(), _set_compilation_env()

    def read_after_parking():
        seen = []
        traced_modules(lambda: (gate.park(), seen.append(is_fx_symbolic_tracing())))
        return seen

    seen, _ = beside(gate, read_after_parking, environment.__enter__)
    assert seen == [True]
