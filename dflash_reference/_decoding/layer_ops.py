"""The operations of a target's layers that decoding fuses: in plain torch, and in Triton for GPUs.

A kernel in a CUDA graph costs microseconds however small it is, and a deep target has thousands.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._drafters.rope import Rotation

STEP_TAIL = 4  # a step's decay and beta, padded so that steps stay aligned to 16 bytes
L2_EPSILON = 1e-6


def rms_norm(
    heads: Tensor,
    weight: Tensor,
    eps: float,
    offset: float = 0.0,
    gate: Tensor | None = None,
    rotation: Rotation | None = None,
) -> Tensor:
    """Normalize, and scale by `offset + weight`. Then multiply by silu(`gate`), or apply RoPE.

    For RoPE, `heads` is [rows, heads, head_dim], and `rotation` may cover only its first columns.
    """
    output = F.rms_norm(heads.float(), weight.shape, offset + weight.float(), eps)
    if gate is not None:
        return (output * F.silu(gate.float())).to(gate.dtype)
    if rotation is not None:
        cos, sin = (each[:, None] for each in rotation)
        first, second, rest = output.tensor_split([cos.shape[2], 2 * cos.shape[2]], -1)
        output = torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)
    return output.to(heads.dtype)


def fuse_rms_norm(module: Any) -> None:
    """If this is one of transformers' plain RMSNorms, run it in one kernel in place of seven."""
    if type(module).__name__.endswith("RMSNorm"):
        weight, eps = module.weight, module.variance_epsilon
        module.forward = functools.partial(
            F.rms_norm, normalized_shape=weight.shape, weight=weight, eps=eps
        )


def prepare_steps(layer: Any, inputs: Tensor, gates: Tensor, steps: Tensor) -> None:
    """Run a GatedDeltaNet layer from its projections up to the delta rule.

    `inputs` is [history + rows, channels], for the convolution; `gates` is [rows, 2 * heads]. Each
    row of `steps`, [heads, rows, _], gets a query, a key, a value, the decay and beta.
    """
    kernel, heads = layer.conv1d.weight[:, 0].float(), len(steps)
    mixed = F.silu((inputs.float().unfold(0, kernel.shape[1], 1) * kernel).sum(-1))
    pairs = mixed[:, : 2 * layer.key_dim].unflatten(1, (2, -1, layer.head_k_dim))
    pairs = pairs * (pairs.square().sum(-1, keepdim=True) + L2_EPSILON).rsqrt()
    query, key = pairs.repeat_interleave(heads // layer.num_k_heads, 2).unbind(1)
    value = mixed[:, 2 * layer.key_dim :].unflatten(1, (heads, -1))
    beta, rate = gates.float().chunk(2, 1)
    decay = (-layer.A_log.float().exp() * F.softplus(rate + layer.dt_bias)).exp()
    tail = F.pad(torch.stack([decay, beta.sigmoid()], -1), (0, STEP_TAIL - 2))
    steps.copy_(torch.cat([query * layer.head_k_dim**-0.5, key, value, tail], -1).transpose(0, 1))


def delta_rule(steps: Tensor, states: Tensor, output: Tensor | None, commit: bool) -> None:
    """Run the gated delta rule from `states`, [heads, value_dim, key_dim], which `commit` updates.

    `output` is [rows, heads, value_dim].
    """
    state, (_, value_dim, key_dim) = states, states.shape
    for row, step in enumerate(steps.unbind(1)):
        query, key, value, tail = step.split([key_dim, key_dim, value_dim, STEP_TAIL], 1)
        state = state * tail[:, 0, None, None]
        correction = tail[:, 1, None] * (value - (state * key[:, None]).sum(2))
        state = state + correction[:, :, None] * key[:, None]
        if output is not None:
            output[row] = (state * query[:, None]).sum(2)
    if commit:
        states.copy_(state)


def run_experts(experts: Any, rows: Tensor, chosen: Tensor) -> Tensor:
    """Run each row through its `chosen` experts, [rows, top_k], to [rows, top_k, hidden]."""
    gate, up = (experts.gate_up_proj[chosen] @ rows[:, None, :, None]).chunk(2, 2)
    output: Tensor = experts.down_proj[chosen] @ (F.silu(gate) * up)
    return output[..., 0]


class LayerOps(NamedTuple):
    rms_norm: Callable[..., Tensor] = rms_norm
    prepare_steps: Callable[[Any, Tensor, Tensor, Tensor], None] = prepare_steps
    delta_rule: Callable[[Tensor, Tensor, Tensor | None, bool], None] = delta_rule
    run_experts: Callable[[Any, Tensor, Tensor], Tensor] = run_experts


def triton_ops() -> LayerOps:
    from . import fused_delta_rule, fused_experts, fused_norm

    return LayerOps(
        fused_norm.rms_norm,
        fused_delta_rule.prepare_steps,
        fused_delta_rule.delta_rule,
        fused_experts.run_experts,
    )
