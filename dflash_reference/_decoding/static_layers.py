"""Which targets can decode in CUDA graphs, and the modules that replace theirs for it."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .._target.model import Target
from .layer_ops import LayerOps, fuse_rms_norm
from .recurrent_state import RecurrentState, StaticDeltaNet

# Their source was checked: with these modules, a pass has fixed shapes and never reads the device.
_HYBRIDS = ("qwen3_5", "qwen3_5_moe")
_MIXTURES = ("mixtral", "qwen3_moe", "qwen3_5_moe")
_FAMILIES = {"llama", "mistral", "qwen2", "qwen3", "gemma3", *_HYBRIDS, *_MIXTURES}
_ZERO_CENTERED_NORMS = ("Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm", "Gemma3RMSNorm")


def can_replay(target: Target) -> bool:
    """Whether each of the target's decoding steps can be the same work, at the same addresses."""
    config, family = target.info.config, _family(target)
    if family not in _FAMILIES or not target.is_plain or target.layers is None:
        return False
    if family in (*_HYBRIDS, *_MIXTURES) and config.hidden_act != "silu":
        return False
    rope_type = target.backbone.rotary_emb.rope_type  # Gemma has one for each kind of layer
    kinds = rope_type.values() if isinstance(rope_type, dict) else [rope_type]
    return not {"dynamic", "longrope"} & set(kinds)  # which follow the text's length


def replace_layers(target: Target, block_size: int, ops: LayerOps) -> RecurrentState | None:
    """Change a shallow copy's modules, and return the state of its linear attention, if any."""
    family = _family(target)
    for module in target.backbone.modules():
        if type(module).__name__ in _ZERO_CENTERED_NORMS:
            module.forward = functools.partial(
                ops.rms_norm, weight=module.weight, eps=module.eps, offset=1.0
            )
        else:
            fuse_rms_norm(module)
    for layer in target.layers:
        if hasattr(layer.mlp, "experts"):
            layer.mlp.experts = _StaticExperts(layer.mlp.experts, block_size, ops)
        if family in _HYBRIDS and hasattr(layer, "self_attn"):
            layer.self_attn = _GatedAttention(layer.self_attn, ops)
    if not (linear := [layer for layer in target.layers if hasattr(layer, "linear_attn")]):
        return None
    state = RecurrentState([layer.linear_attn for layer in linear], block_size, ops)
    for index, layer in enumerate(linear):
        layer.linear_attn = StaticDeltaNet(layer.linear_attn, state, index)
    return state


def _family(target: Target) -> str:
    """The model's folder in transformers. Code that comes with a target has none."""
    return str(target.info.modeling.__package__).removeprefix("transformers.models.")


class _StaticExperts(nn.Module):
    """Runs a block's experts at fixed shapes. A longer prompt takes transformers' own way."""

    def __init__(self, experts: Any, block_size: int, ops: LayerOps) -> None:
        super().__init__()
        self._experts, self._block_size, self._ops = experts, block_size, ops

    def forward(self, rows: Tensor, chosen: Tensor, shares: Tensor) -> Any:
        if len(rows) > self._block_size:
            return self._experts(rows, chosen, shares)
        outputs = self._ops.run_experts(self._experts, rows, chosen)
        return (outputs * shares[:, :, None]).sum(1).to(rows.dtype)


class _GatedAttention(nn.Module):
    """Qwen3.5's attention, with each norm and its partial RoPE in one kernel."""

    def __init__(self, attention: Any, ops: LayerOps) -> None:
        super().__init__()
        self._attention, self._ops = attention, ops

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attend: Callable[..., Tensor],
        **_: object,
    ) -> tuple[Tensor, None]:
        own, rows = self._attention, hidden_states[0]
        rotation = tuple(each[0].chunk(2, 1)[0] for each in position_embeddings)
        query, gate = own.q_proj(rows).unflatten(1, (-1, 2, own.head_dim)).unbind(2)
        key, value = (
            project(rows).unflatten(1, (-1, own.head_dim)) for project in (own.k_proj, own.v_proj)
        )
        query, key = (
            self._ops.rms_norm(heads, norm.weight, norm.eps, offset=1.0, rotation=rotation)
            for heads, norm in ((query, own.q_norm), (key, own.k_norm))
        )
        by_head = (each.transpose(0, 1)[None] for each in (query, key, value))
        mixed = attend(own.layer_idx, *by_head, own.scaling)
        return own.o_proj((mixed * gate.sigmoid()).flatten(2)), None
