"""A drafter's shape, and the checks on it. Nothing here imports torch."""

import math
from dataclasses import dataclass, fields
from typing import Any

SLIDING, FULL = "sliding_attention", "full_attention"
Scaling = tuple[tuple[str, Any], ...]  # the sorted items of `rope_scaling`; none for plain RoPE

ORIGINAL_LENGTH = "original_max_position_embeddings"
# Required and optional keys. The types that are left out depend on the length of the sequence.
_KEYS: dict[str, tuple[set[str], set[str]]] = {
    "linear": ({"factor"}, set()),
    "llama3": ({"factor", ORIGINAL_LENGTH, "low_freq_factor", "high_freq_factor"}, set()),
    "yarn": (
        {"factor", ORIGINAL_LENGTH},
        {"attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"},
    ),
}


@dataclass(frozen=True, kw_only=True)
class DrafterConfig:
    """The drafter's shape. Names are those of its `config.json`."""

    architecture: str = "dflash"  # a key of `ARCHITECTURES`
    hidden_size: int
    vocab_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    layer_types: tuple[str, ...]
    sliding_window: int | None
    block_size: int
    mask_token_id: int
    target_layer_ids: tuple[int, ...]
    num_target_layers: int
    rope_theta: float
    max_position_embeddings: int
    rms_norm_eps: float = 1e-6
    rope_scaling: Scaling = ()
    is_causal: bool | None = None  # within a block, in every layer; None: in sliding layers only
    # Only drafters from elsewhere have these.
    attention_bias: bool = False
    input_embedding_scale: float = 1.0
    output_multiplier: float = 1.0
    final_logit_softcapping: float | None = None

    @classmethod
    def fitting(cls, shared: "DrafterConfig", is_trained: bool) -> dict[str, Any]:
        """Choose this class's own fields for a DFlash drafter's shape, where defaults would not do.

        `is_trained` says that the drafter brings weights.
        """
        return {}

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type in (int, float) and not (
                isinstance(value, field.type | int) and value >= 0
            ):
                raise ValueError(f"{field.name} cannot be {value!r}")
            if field.type is bool and not isinstance(value, bool):
                raise ValueError(f"{field.name} cannot be {value!r}")
        self._check_positive(*self.scales)
        if self.mask_token_id >= self.vocab_size:
            raise ValueError(f"mask_token_id {self.mask_token_id} is not in the vocabulary")
        if not set(self.target_layer_ids) <= set(range(self.num_target_layers - 1)):
            raise ValueError("target_layer_ids must be layers of the target, before its last")
        if not set(self.layer_types) <= {FULL, SLIDING if self.sliding_window else FULL}:
            raise ValueError(f"layer_types must be {FULL}, or {SLIDING} with a sliding_window")
        if not isinstance(self.is_causal, bool | None):
            raise ValueError(f"is_causal cannot be {self.is_causal!r}")
        if self.rope_theta <= 1:
            raise ValueError(f"rope_theta cannot be {self.rope_theta!r}")
        check_scaling(self.rope_scaling)

    def _check_positive(self, *names: str, kinds: tuple[type, ...] = (int, float)) -> None:
        for name in names:
            if type(value := getattr(self, name)) not in kinds or not 0 < value < math.inf:
                raise ValueError(f"{name} cannot be {value!r}")

    @property
    def draft_count(self) -> int:
        """The drafts of a block, which come from its last slots."""
        return self.block_size - 1

    @property
    def scales(self) -> dict[str, float]:
        """The scales of embedding and logits, and the logits' cap, as far as they do anything."""
        idle = {"input_embedding_scale": 1, "output_multiplier": 1, "final_logit_softcapping": None}
        return {name: getattr(self, name) for name in idle if getattr(self, name) != idle[name]}

    @property
    def windows(self) -> list[int | None]:
        """Each layer's window; None for a full layer."""
        return [self.sliding_window if kind == SLIDING else None for kind in self.layer_types]

    @property
    def used_window(self) -> int | None:
        """The window in use: None if no layer slides, whatever `sliding_window` says."""
        return self.sliding_window if SLIDING in self.layer_types else None

    @property
    def causal_layers(self) -> list[bool]:
        """Whether each layer hides a block's later slots from its earlier ones."""
        return [is_layer_causal(window, self.is_causal) for window in self.windows]


def is_layer_causal(window: int | None, is_causal: bool | None) -> bool:
    return window is not None if is_causal is None else is_causal


def check_scaling(scaling: Scaling) -> None:
    if not scaling:
        return
    values = dict(scaling)
    kind = values.pop("rope_type", None)
    if kind not in _KEYS:
        raise ValueError(f"rope_type {kind!r} is not supported, only {', '.join(_KEYS)} or default")
    required, optional = _KEYS[kind]
    if missing := required - values.keys():
        raise ValueError(f"{kind} RoPE needs {min(missing)}")
    for name, value in values.items():
        if name not in required | optional:
            raise ValueError(f"{name} is not supported in {kind} RoPE")
        is_number = isinstance(value, int | float) and 0 <= value < math.inf
        if not is_number or (name in required and value == 0):
            raise ValueError(f"{name} cannot be {value!r}")
    if kind == "llama3" and values["low_freq_factor"] >= values["high_freq_factor"]:
        raise ValueError("low_freq_factor must be below high_freq_factor")
