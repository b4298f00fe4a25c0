"""One thread's default dtype gives what torch's own does."""

import numpy as np
import pytest
import torch

from tests.harness import PATIENCE, run_script, spawn
from torch_threadsafe_compile._mechanisms.default_dtype import own_default_dtype

NAMES = {"torch": torch, "np": np, "F": torch.nn.functional, "n": torch.arange(1, 2000, 37)}
EXPRESSIONS = """
torch.zeros(2); torch.ones(2, 2); torch.empty(0); torch.eye(2); torch.rand(5); torch.randn(40)
torch.normal(0.0, 1.0, (5,)); torch.normal(n.float(), 1.0); torch.randint(9, (3,))
torch.randperm(3); torch.ops.aten.ones.default([2])
torch.full((2,), 0.1); torch.full((2,), 3); torch.full((2,), n.float()[1])
torch.arange(5); torch.arange(0, 300, 0.7); torch.linspace(0, 1, 77); torch.logspace(0, 1, 9)
torch.hann_window(9); torch.scalar_tensor(3); torch.empty_strided((0,), (1,))
torch.tensor(0.1); torch.tensor([[1, 0.1]]); torch.tensor([1]); torch.tensor([])
torch.tensor(np.ones(2, "f")); torch.tensor([np.float32(0.1)]); torch.as_tensor(n.float())
torch.asarray([0.1]); torch.sparse_coo_tensor([[0]], [0.1], check_invariants=True).to_dense()
torch.Tensor(2, 3).zero_(); torch.Tensor([0.1, 3]); torch.Tensor(); torch.FloatTensor([0.1])
torch.Tensor(np.ones(2)); torch.Tensor(torch.Size([2])).zero_(); torch.Tensor(n.float())
n / 3; 3 / n; n / (n + 1); n * 0.1; 0.1 - n; n + 1; n // 0.7; 1.001**n; n**0.5; (n > 9) * 0.1
n.sqrt(); torch.log(n); n.sigmoid(); torch.div(1, 3); n.clamp(min=0.5); torch.atan2(n, n + 1)
torch.where(n > 9, 0.1, 0); torch.where(n > 9, n, 0.1); n.where(n > 9, 0.1); n > 300.5; n == 1000.0
n.float(); n.double(); n.to(torch.float32); n.type(torch.FloatTensor); n.type_as(n.float())
n.float() / 3; n * n.float()[1]; n.new_ones(2); torch.zeros_like(n); n.cfloat(); F.pad(n, (1, 1))
torch.zeros(2, dtype=torch.float32); torch.ones(2, dtype=None); torch.ones(2, out=n.float()[:2])
torch.ones(1, dtype=torch.result_type(n, 0.1)); torch.ones(1, dtype=torch.get_default_dtype())
torch.tensor(torch.finfo(torch.get_default_dtype()).eps); torch.nn.Linear(3, 3).weight
n * np.float64(0.3); n + np.float32(0.3); torch.tensor(torch.finfo().eps)
"""


def results(dtype):
    before, found = torch.get_default_dtype(), {}
    torch.set_default_dtype(dtype)
    try:
        for expression in EXPRESSIONS.strip().replace("\n", "; ").split("; "):
            torch.manual_seed(0)
            result = eval(expression, dict(NAMES))
            found[expression] = result.dtype, result.tolist()
    finally:
        torch.set_default_dtype(before)
    return found


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_results_are_those_of_the_real_default(dtype):
    expected = results(dtype)
    with own_default_dtype():
        found = results(dtype)
    assert [expression for expression in found if found[expression] != expected[expression]] == []


def test_complex_numbers_follow():
    with own_default_dtype():
        torch.set_default_dtype(torch.float64)
        made = torch.tensor(0.1j), torch.full((), 0.1j), torch.tensor(1) * 0.1j
    assert [tensor.item() for tensor in made] == [0.1j] * 3


def test_the_dtype_stays_in_its_thread_and_block():
    def dtypes():
        tensors = torch.ones(1), torch.Tensor(1), torch.nn.Parameter(torch.ones(1))
        return {torch.get_default_dtype(), *(tensor.dtype for tensor in tensors)}

    before = type(torch), dict(vars(torch.Tensor))
    with pytest.raises(TypeError, match="floating-point"), own_default_dtype():
        torch.set_default_dtype(torch.float16)
        assert dtypes() == {torch.float16}
        assert spawn(dtypes).result(PATIENCE) == {torch.float32}
        torch.set_default_dtype(torch.int64)
    assert dtypes() == {torch.float32}
    assert (type(torch), dict(vars(torch.Tensor))) == before


def test_dynamo_may_be_first_imported_inside_the_block():
    run_script("""
        import torch
        from torch_threadsafe_compile._mechanisms.default_dtype import own_default_dtype
        def make():
            return torch.ones(1, dtype=torch.get_default_dtype())
        with own_default_dtype():
            torch.set_default_dtype(torch.float16)
            assert torch.compile(make, backend="eager")().dtype is torch.float16
            add = torch.compile(lambda n: n / 2 + torch.ones(1), backend="eager", fullgraph=True)
            assert add(torch.arange(2)).dtype is torch.float16
            assert add(torch.ones(2, dtype=torch.float32)).dtype is torch.float32
        assert torch.compile(make, backend="eager", fullgraph=True)().dtype is torch.float32
    """)
