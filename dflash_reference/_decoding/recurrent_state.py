"""The state of a hybrid target's GatedDeltaNet layers, at fixed addresses and with a rollback.

A block's pass leaves the state alone, and records each row's inputs to the recurrence. Keeping a
prefix runs the recurrence over those rows again: for all layers in one kernel, and with no weight.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layer_ops import STEP_TAIL, LayerOps


class RecurrentState:
    def __init__(self, layers: Sequence[Any], block_size: int, ops: LayerOps) -> None:
        first, count, self.ops = layers[0], len(layers), ops
        like, heads = first.in_proj_qkv.weight, (count, first.num_v_heads)
        key_dim, value_dim = first.head_k_dim, first.head_v_dim
        self.history = first.conv_kernel_size - 1
        # The convolution's inputs: those of the last kept rows, and then the block's.
        self.inputs = like.new_zeros(count, self.history + block_size, first.conv_dim)
        self.states = like.new_zeros(*heads, value_dim, key_dim, dtype=torch.float32)
        self.steps = self.states.new_zeros(*heads, block_size, 2 * key_dim + value_dim + STEP_TAIL)

    def keep(self, count: int) -> None:
        """Absorb the first `count` rows of the last block."""
        steps, states = self.steps.flatten(0, 1), self.states.flatten(0, 1)
        self.ops.delta_rule(steps[:, :count], states, None, True)
        self.inputs[:, : self.history] = self.inputs[:, count : count + self.history].clone()


class StaticDeltaNet(nn.Module):
    """Takes the place of transformers' GatedDeltaNet. A prompt replaces the state at once."""

    def __init__(self, layer: Any, state: RecurrentState, index: int) -> None:
        super().__init__()
        self._layer, self._state, self._index = layer, state, index
        self._gate_weight = torch.cat([layer.in_proj_b.weight, layer.in_proj_a.weight]).detach()

    def forward(self, hidden_states: Tensor, is_prompt: bool, **_: object) -> Any:
        layer, state, index, rows = self._layer, self._state, self._index, hidden_states[0]
        ops, history, count = state.ops, state.history, len(rows)
        states, steps = state.states[index], state.steps[index]
        if is_prompt:
            inputs = F.pad(layer.in_proj_qkv(rows), (0, 0, history, 0))
            state.inputs[index, :history] = inputs[count:]
            states.zero_()
            steps = steps.new_empty(len(steps), count, steps.shape[2])
        else:
            inputs, steps = state.inputs[index, : history + count], steps[:, :count]
            torch.mm(rows, layer.in_proj_qkv.weight.T, out=inputs[history:])
        ops.prepare_steps(layer, inputs, F.linear(rows, self._gate_weight), steps)
        mixed = states.new_empty(count, *states.shape[:2])
        ops.delta_rule(steps, states, mixed, is_prompt)
        gate = layer.in_proj_z(rows).view(mixed.shape)
        mixed = ops.rms_norm(mixed, layer.norm.weight, layer.norm.variance_epsilon, gate=gate)
        return layer.out_proj(mixed.view(1, count, -1))
