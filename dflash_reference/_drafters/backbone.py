"""What all drafter architectures share: fused taps as context, and layers that fill blocks."""

import abc
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._base.copies import safe_copies
from .._base.errors import InputError
from .config import DrafterConfig
from .layers import KeysValues, Layer
from .masks import Blocks, dense_mask, tiled_mask, visible_keys
from .rope import Rotation, rotation_at

# Runs one layer: from its index, the layer, its input and the rotation, to its output.
RunLayer = Callable[[int, Any, Tensor, Rotation], Tensor]


@dataclass(frozen=True)
class LogitTransform:
    """What lies between a model's final norm and its logits, besides the head."""

    input_scale: float = 1.0  # of the head's input
    scale: float = 1.0  # of its output
    cap: float | None = None  # then cap * tanh(logits / cap)

    def after_head(self, logits: Tensor) -> Tensor:
        if self.cap:
            return (logits * (self.scale / self.cap)).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits * self.scale

    def slope(self, logits: Tensor) -> Tensor | None:
        """Differentiate `after_head`, given its result. None stands for 1."""
        if self.cap:
            return (logits / self.cap).square_().sub_(1).mul_(-self.scale)
        return None if self.scale == 1 else logits.new_full((), self.scale).expand_as(logits)


@dataclass(frozen=True)
class EmbedAndHead:
    """The target's embedding and head, which the drafter borrows and never trains."""

    embedding: Tensor  # [vocabulary, hidden]
    head: Tensor  # [vocabulary, hidden]
    head_bias: Tensor | None
    transform: LogitTransform | None = LogitTransform()  # None if the target does more than that
    head_tokens: Tensor | None = None  # the token of each row, if the head has only some

    def logits(self, hidden: Tensor) -> Tensor:
        """Apply the bare head, through which the drafter learns and drafts.

        `hidden` is 2-D: on a CPU, a sliced 3-D input is 20 times slower.
        """
        return F.linear(hidden, self.head, self.head_bias)

    def target_logits(self, final: Tensor) -> Tensor:
        """Compute the target's own logits from the output of its final norm, [rows, hidden]."""
        transform = self.known_transform()
        if transform.input_scale != 1:
            final = final * transform.input_scale
        return transform.after_head(self.logits(final))

    def known_transform(self) -> LogitTransform:
        if self.transform is None:
            raise InputError(
                "--labels target cannot be used: this target does more to get its logits than to "
                "scale and cap its head's output. Use --labels data"
            )
        return self.transform

    def transposed_logits(self, hidden: Tensor) -> Tensor:
        """Return [vocabulary, rows]. For few rows, this order is 4x faster on a CPU in fp32."""
        logits = self.head @ hidden.T
        return logits if self.head_bias is None else logits + self.head_bias[:, None]

    def greedy_tokens(self, hidden: Tensor) -> Tensor:
        return self.transposed_logits(hidden).argmax(0)

    @safe_copies()
    def to(self, device: torch.device, dtype: torch.dtype) -> "EmbedAndHead":
        embedding = self.embedding.to(device, dtype)
        head = embedding if self.head.is_set_to(self.embedding) else self.head.to(device, dtype)
        bias = None if self.head_bias is None else self.head_bias.to(device, dtype)
        tokens = None if self.head_tokens is None else self.head_tokens.to(device)
        return replace(self, embedding=embedding, head=head, head_bias=bias, head_tokens=tokens)

    def with_head_rows(self, rows: Tensor) -> "EmbedAndHead":
        bias = None if self.head_bias is None else self.head_bias[rows]
        return replace(self, head=self.head[rows], head_bias=bias, head_tokens=rows)


class Drafts(NamedTuple):
    tokens: Tensor  # [drafts]
    probs: Tensor | None = None  # [drafts, vocabulary]: what they were sampled from

    def first(self, count: int) -> "Drafts":
        return Drafts(self.tokens[:count], None if self.probs is None else self.probs[:count])


Draw = Callable[[Tensor], Drafts]  # samples a draft from each row of logits


class Drafter(nn.Module, abc.ABC):
    layer_class: ClassVar[type[Layer]] = Layer
    truncates_drafts: ClassVar[bool] = True  # whether top-p and top-k apply to sampled drafts

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.config, width = config, config.hidden_size
        self.fc = nn.Linear(len(config.target_layer_ids) * width, width, bias=False)
        self.hidden_norm = nn.RMSNorm(width, config.rms_norm_eps)
        self.layers: Any = nn.ModuleList(self.layer_class(config) for _ in config.layer_types)
        self.norm = nn.RMSNorm(width, config.rms_norm_eps)
        self.transform = LogitTransform(1, config.output_multiplier, config.final_logit_softcapping)

    @property
    def context_modules(self) -> list[nn.Module]:
        """The modules that `context` uses."""
        attention = [layer.self_attn for layer in self.layers]
        shared = [part for each in attention for part in (each.k_proj, each.v_proj, each.k_norm)]
        return [self.fc, self.hidden_norm, *shared]

    @property
    def output_modules(self) -> list[nn.Module]:
        """The modules after the last layer, which the objective trains."""
        return [self.norm]

    def context(self, taps: Tensor, positions: Tensor) -> list[KeysValues]:
        """Compute each layer's keys and values for rows of taps, [S, taps * hidden]."""
        fused, rotation = self.hidden_norm(self.fc(taps)), rotation_at(positions, self.config)
        return [layer.self_attn.keys_values(fused, rotation) for layer in self.layers]

    def masked_blocks(self, blocks: Blocks, embedding: Tensor) -> tuple[Tensor, Rotation]:
        """Embed the blocks' tokens, [blocks * block_size, hidden], and compute their rotation."""
        size, mask_token = self.config.block_size, self.config.mask_token_id
        tokens = F.pad(blocks.anchor_tokens[:, None], (0, size - 1), value=mask_token).flatten()
        anchors = blocks.anchors - blocks.document_starts
        positions = anchors[:, None] + torch.arange(size, device=anchors.device)
        slots, scale = F.embedding(tokens, embedding), self.config.input_embedding_scale
        return slots if scale == 1 else slots * scale, rotation_at(positions.flatten(), self.config)

    def layer_masks(self, blocks: Blocks, length: int, tiled: bool) -> list[Any]:
        """Build each layer's mask over `length` context rows. Layers of one kind share theirs."""
        build = tiled_mask if tiled else dense_mask
        size, is_causal = self.config.block_size, self.config.is_causal
        by_window = {
            window: build(visible_keys(blocks, size, length, window, is_causal), length)
            for window in set(self.config.windows)
        }
        return [by_window[window] for window in self.config.windows]

    def fill_blocks(
        self,
        blocks: Blocks,
        embedding: Tensor,
        run_layer: RunLayer,
        select: Callable[[Tensor], Tensor] = lambda slots: slots,
    ) -> Tensor:
        """Run the forward pass, for training and decoding alike: [blocks * block_size, hidden].

        `run_layer` brings the context and the mask. `select` picks the rows that are wanted.
        """
        slots, rotation = self.masked_blocks(blocks, embedding)
        for index, layer in enumerate(self.layers):
            slots = run_layer(index, layer, slots, rotation)
        output: Tensor = self.norm(select(slots))
        return output

    def forward(self, context: list[KeysValues], blocks: Blocks, embedding: Tensor) -> Tensor:
        """Fill the blocks, with dense masks."""
        masks = self.layer_masks(blocks, context[0][0].shape[1], tiled=False)

        def run_layer(index: int, layer: Any, slots: Tensor, rotation: Rotation) -> Any:
            return layer(slots, rotation, context[index], masks[index])

        return self.fill_blocks(blocks, embedding, run_layer)

    def document_context(self, taps: Tensor) -> list[KeysValues]:
        """Compute the context of one document, from its start."""
        return self.context(taps, torch.arange(len(taps), device=taps.device))

    def draft_slots(self, rows: Tensor) -> Tensor:
        """Pick the slots that draft: [blocks * block_size, ...] to [blocks, drafts, ...]."""
        by_block: Tensor = rows.unflatten(0, (-1, self.config.block_size))
        return by_block[:, -self.config.draft_count :]

    @abc.abstractmethod
    def propose(
        self, hidden: Tensor, anchors: Tensor, frozen: EmbedAndHead, sample: Draw | None = None
    ) -> Drafts:
        """Turn filled blocks and their anchor tokens into drafts, one block after another.

        Without `sample`, the drafts are greedy, and a CUDA graph must be able to hold the work.
        """

    def initial_weight(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        if name.endswith(".bias"):
            return torch.zeros(shape)
        if len(shape) == 1:
            return torch.ones(shape)
        return torch.empty(shape).normal_(0, 0.02, generator=generator)
