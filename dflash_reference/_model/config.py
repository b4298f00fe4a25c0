from dataclasses import dataclass

SLIDING, FULL = "sliding_attention", "full_attention"


@dataclass(frozen=True, kw_only=True)
class DrafterConfig:
    """The drafter's shape. Names are those of its `config.json`."""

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

    @property
    def windows(self) -> list[int | None]:
        """Each layer's window; None for a full layer."""
        return [self.sliding_window if kind == SLIDING else None for kind in self.layer_types]
