"""Linear layers whose matmuls can run in FP8, or with fused gradient accumulation."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

VALUES, GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2  # gradients need range over precision
FP8_MULTIPLE = 16  # of every width in an FP8 matmul


class Linear(nn.Linear):
    """A linear layer for 2-D inputs."""

    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__(inputs, outputs, bias=bias)
        self.in_fp8 = False
        self._gradient_sum: Tensor | None = None

    def sum_gradient_into(self, total: Tensor) -> None:
        """Have backward add the weight's gradient to `total`, which saves a pass over memory."""
        self.weight.requires_grad_(False)
        self._gradient_sum = total

    def forward(self, rows: Tensor) -> Tensor:
        output: Tensor
        if self.in_fp8:
            output = _Fp8Matmul.apply(rows, self.weight, self._gradient_sum)  # type: ignore[no-untyped-call]
        elif self._gradient_sum is not None:
            output = _AccumulatingMatmul.apply(rows, self.weight, self._gradient_sum)  # type: ignore[no-untyped-call]
        else:
            return super().forward(rows)
        return output if self.bias is None else output + self.bias


@torch.library.custom_op("dflash_reference::add_weight_gradient", mutates_args=["total"])
def _add_weight_gradient(total: Tensor, gradient: Tensor, rows: Tensor) -> None:
    if total.dtype == rows.dtype:
        total.addmm_(gradient.T, rows)
    elif total.is_cuda:
        torch.addmm(total, gradient.T, rows, total.dtype, out=total)
    else:
        total += gradient.T @ rows


class _AccumulatingMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, total: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight)
        ctx.total = total
        return rows @ weight.T

    @staticmethod
    def backward(ctx: Any, *gradient: Tensor) -> tuple[Tensor, None, None]:
        rows, weight = ctx.saved_tensors
        _add_weight_gradient(ctx.total, gradient[0], rows)
        return gradient[0] @ weight, None, None


class Fp8(NamedTuple):
    """A matrix that stands for `values * scale`."""

    values: Tensor
    scale: Tensor

    def transposed(self) -> "Fp8":
        return Fp8(self.values.T.contiguous(), self.scale)


def to_fp8(matrix: Tensor, dtype: torch.dtype, bound: Tensor | None = None) -> Fp8:
    """Scale so that `bound`, by default the largest magnitude, is the format's largest number."""
    largest = torch.finfo(dtype).max
    bound = matrix.abs().amax() if bound is None else bound
    scale = bound.float().clamp(min=1e-20) / largest
    return Fp8((matrix.float() * (1 / scale)).clamp(-largest, largest).to(dtype), scale)


def fp8_linear(rows: Fp8, weight: Fp8, dtype: torch.dtype, fast_sums: bool = False) -> Tensor:
    """`fast_sums` accumulates in fewer bits than fp32, which only short sums can afford."""
    operands = rows.values, weight.values.T, rows.scale, weight.scale
    return torch._scaled_mm(*operands, out_dtype=dtype, use_fast_accum=fast_sums)


class _Fp8Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, total: Tensor | None) -> Tensor:
        ctx.total = total
        fp8_rows, fp8_weight = to_fp8(rows, VALUES), to_fp8(weight, VALUES)
        ctx.save_for_backward(*fp8_rows, *fp8_weight)
        return fp8_linear(fp8_rows, fp8_weight, rows.dtype)

    @staticmethod
    def backward(ctx: Any, *gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        rows, weight = Fp8(*ctx.saved_tensors[:2]), Fp8(*ctx.saved_tensors[2:])
        by_output, dtype = to_fp8(gradient[0].contiguous(), GRADIENTS), gradient[0].dtype
        by_rows = fp8_linear(by_output, weight.transposed(), dtype)
        by_weight = fp8_linear(by_output.transposed(), rows.transposed(), dtype)
        if ctx.total is None:
            return by_rows, by_weight, None
        ctx.total.add_(by_weight)
        return by_rows, None, None
