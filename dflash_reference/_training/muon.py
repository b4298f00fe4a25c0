"""Muon: momentum whose matrices are orthogonalized, scaled so that AdamW's learning rates serve.

torch's own always multiplies in bfloat16, which most CPUs only emulate, and launches some twenty
kernels for each matrix.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

# Early gradients soon grow stale, so the momentum rises over the first steps.
_FIRST_MOMENTUM, _MOMENTUM, _RISING_STEPS = 0.85, 0.95, 300
_COEFFICIENTS, _ITERATIONS = (3.4445, -4.775, 2.0315), 5  # of Newton-Schulz
_ADAMW_RMS = 0.2  # of an update (arXiv 2502.16982)
_MOST_STACKED = 2**24  # numbers, unless one matrix has more


def suits_muon(name: str, weight: Tensor) -> bool:
    """Whether this is a hidden matrix. Norms, vocabulary tables and heads stay with AdamW."""
    return weight.dim() == 2 and name.startswith(("fc.", "layers."))


class Muon(torch.optim.Optimizer):
    """Updates matrices of one shape together, with Nesterov momentum."""

    def __init__(self, weights: Iterable[Tensor], weight_decay: float) -> None:
        by_shape: dict[torch.Size, list[Tensor]] = {}
        for weight in weights:
            by_shape.setdefault(weight.shape, []).append(weight)
        groups = []
        for shape, alike in by_shape.items():
            count = max(_MOST_STACKED // shape.numel(), 1)
            groups += [{"params": alike[at : at + count]} for at in range(0, len(alike), count)]
        super().__init__(groups, {"lr": 0.0, "weight_decay": weight_decay})

    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights, rate = group["params"], group["lr"]
            for weight in weights:
                if not self.state[weight]:
                    self.state[weight] = {"step": 0, "exp_avg": torch.zeros_like(weight)}
            first = self.state[weights[0]]
            first["step"] = int(first["step"]) + 1  # a resumed run brings a tensor
            risen = min(first["step"] / _RISING_STEPS, 1)
            momentum = _FIRST_MOMENTUM + risen * (_MOMENTUM - _FIRST_MOMENTUM)
            gradients = [weight.grad for weight in weights]
            averages = [self.state[weight]["exp_avg"] for weight in weights]
            torch._foreach_lerp_(averages, gradients, 1 - momentum)
            ahead = torch.stack(torch._foreach_lerp(gradients, averages, momentum))
            updates = ahead.copy_(_orthogonalized(ahead)).unbind()
            size = _ADAMW_RMS * math.sqrt(max(weights[0].shape))
            torch._foreach_mul_(weights, 1 - rate * group["weight_decay"])
            torch._foreach_add_(weights, updates, alpha=-rate * size)


def _orthogonalized(matrices: Tensor) -> Tensor:
    """Bring the singular values of each matrix, [count, rows, columns], close to 1."""
    if matrices.shape[1] > matrices.shape[2]:  # so that the Gram matrix is the smaller one
        return _orthogonalized(matrices.mT).mT
    matrices = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-7)
    if matrices.is_cuda:
        matrices = matrices.bfloat16()
    linear, cubic, quintic = _COEFFICIENTS
    for _ in range(_ITERATIONS):
        gram = matrices @ matrices.mT
        polynomial = gram.baddbmm(gram, gram, beta=cubic, alpha=quintic)
        matrices = matrices.baddbmm(polynomial, matrices, beta=linear)
    return matrices
