"""The target's pass over chunks of many sequences, packed into one row."""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .._concurrency.cuda_graphs import CapturedCall, capture_call
from .._target.model import Target
from .kv_cache import with_external_cache
from .layer_ops import fuse_rms_norm
from .paged_cache import Chunk, GatheredAttention, PagedKVCache, Tokens, lay_out

Attention = Callable[..., Tensor]  # from the queries, a layer's cache and `scale`


class PagedRunner:
    """Runs a target on a `PagedKVCache`. With the kernel, a pass is padded to a shape bucket."""

    def __init__(
        self, target: Target, taps: Sequence[int], use_kernel: bool, use_graphs: bool
    ) -> None:
        self._model, self._taps = with_external_cache(target).model.model, taps
        self._use_kernel, self._use_graphs = use_kernel, use_graphs
        self._like, layers = target.embed_and_head.embedding, self._model.layers
        key_heads = target.info.config.num_key_value_heads
        self._shape = len(layers), key_heads, layers[0].self_attn.head_dim
        for module in self._model.modules() if use_kernel else ():
            fuse_rms_norm(module)
        self._graphs: dict[int, CapturedCall] = {}  # by bucket
        self.reset()

    def reset(self) -> None:
        self._graphs.clear()
        self.cache = PagedKVCache(*self._shape, self._like)
        self._table = self._like.new_zeros(0, dtype=torch.long)

    def grow(self, pages: int) -> None:
        self._graphs.clear()  # which have the old addresses
        self.cache.grow(pages)
        self._table = self._table.new_zeros(pages)

    def run(self, chunks: Sequence[Chunk]) -> Tensor:
        """Return each token's taps and final hidden state, which last until the next call."""
        (fields, table), device = lay_out(chunks), self._like.device
        if not self._use_kernel:
            heads_per_key = self._model.layers[0].self_attn.num_key_value_groups
            attention = GatheredAttention(chunks, heads_per_key, self._like)
            return self._forward(Tokens(*fields.to(device)), attention)
        count, size = fields.shape[1], _bucket(fields.shape[1])
        fields = F.pad(fields, (0, size - count))
        self._table[: len(table)].copy_(table)
        if not self._use_graphs:
            return self._forward_with_kernel(fields.to(device))[:count]
        if size not in self._graphs:
            torch.cuda.empty_cache()  # as a capture cannot free what other streams have cached
            self._graphs[size] = capture_call(self._forward_with_kernel, [fields.to(device)])
        graph, (static_fields,), output = self._graphs[size]
        static_fields.copy_(fields)
        graph.replay()
        states: Tensor = output[:count]
        return states

    def _forward_with_kernel(self, fields: Tensor) -> Tensor:
        from .paged_attention import paged_attention

        tokens = Tokens(*fields)
        attention = functools.partial(paged_attention, table=self._table, tokens=tokens)
        return self._forward(tokens, attention)

    def _forward(self, tokens: Tokens, attention: Attention) -> Tensor:
        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            rows = torch.stack([key[0].transpose(0, 1), value[0].transpose(0, 1)], 1)
            cache = self.cache.layers[layer].index_copy_(0, tokens.slots, rows)
            return attention(query[0].transpose(0, 1), cache, scale=scale)[None]

        output = self._model(
            tokens.ids[None],
            position_ids=tokens.positions[None],
            use_cache=False,
            output_hidden_states=bool(self._taps),
            attend=attend,
        )
        tapped = [output.hidden_states[tap + 1] for tap in self._taps]
        return torch.cat([*tapped, output.last_hidden_state], -1)[0]


def _bucket(tokens: int) -> int:
    """Round up to 32, 64, 128, 256, 384, 512, 768, 1024, 1536 and so on."""
    power = max(1 << (tokens - 1).bit_length(), 32)
    return power * 3 // 4 if 256 < tokens <= power * 3 // 4 else power
