"""Left-padded batches of like length, for targets that a paged KV cache does not serve."""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from .._base.devices import gpus_among
from .._target.model import Target
from .._target.placement import room_on
from .batcher import Batcher, Request
from .generation import complete
from .sampler import Sampler

_MAX_ROWS = {"cpu": 32, "cuda": 512}
_BATCHES_SORTED_TOGETHER = 16


class PaddedBatcher(Batcher):
    """Sizes each batch to the free memory. A checked target's finished rows leave it at once."""

    def __init__(self, target: Target, sampler: Sampler, max_rows: int | None) -> None:
        super().__init__(target, sampler, max_rows or _MAX_ROWS[target.device.type])
        self._drops_rows = target.info.is_checked and target.info.rope_switch is None
        self._inputs: dict[str, Any] = {}  # of the next pass

    @property
    def wanted(self) -> int:
        is_short = len(self.waiting) < self._max_rows
        return _BATCHES_SORTED_TOGETHER * self._max_rows - len(self.waiting) if is_short else 0

    def _drop_cache(self) -> None:
        self._inputs = {}

    def _advance(self) -> None:
        if not self._running:
            self._drop_cache()
            self._admit()
        if self._drops_rows:
            self._decode_token()
            return
        prompts, seeds = zip(*((each.prompt, each.seed) for each in self._running), strict=True)
        limit = self._running[0].remaining
        completions = complete(self._target, prompts, limit, self._sampler, seeds)
        for request, (ids, stop) in zip(self._running, completions, strict=True):
            request.ids += ids if stop is None else [*ids, stop]
            request.stop, request.is_done = stop, True

    def _admit(self) -> None:
        """Take the longest prompts first, so that memory runs out early, if at all."""
        queue = sorted(self.waiting, key=lambda each: (each.remaining, -len(each.ids)))
        alike = itertools.takewhile(lambda each: each.remaining == queue[0].remaining, queue)
        self._running = list(alike)[: min(self._max_rows, self._rows_that_fit(queue[0]))]
        self.waiting.clear()
        self.waiting += queue[len(self._running) :]

    def _rows_that_fit(self, longest: Request) -> int:
        """Estimate that, but never below a CPU's batch: running out of memory corrects it."""
        if not (gpus := gpus_among(self._target.placement.devices)):
            return self._max_rows
        room = min(room_on(gpu, 0, None) for gpu in gpus)
        cache, work = _row_bytes(self._target, len(longest.ids), longest.max_length)
        return max(room // (cache // len(gpus) + work), _MAX_ROWS["cpu"])

    def _decode_token(self) -> None:
        if not self._inputs:
            width = len(self._running[0].ids)
            rows = [[-1] * (width - len(each.ids)) + each.ids for each in self._running]
            ids = self._tensor(rows)
            self._inputs = {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long()}
        mask, count = self._inputs["attention_mask"], self._inputs["input_ids"].shape[1]
        positions = (mask.cumsum(1)[:, -count:] - 1).clamp_(min=0)
        output = self._target.model(
            **self._inputs, position_ids=positions, use_cache=True, logits_to_keep=1
        )
        caches: dict[str, Any] = {
            key: each for key, each in output.items() if isinstance(each, transformers.Cache)
        }
        self._append_next(self._running, output.logits[:, -1])
        kept = [row for row, request in enumerate(self._running) if not request.is_done]
        ids = self._tensor([self._running[row].ids[-1:] for row in kept])
        if 0 < len(kept) < len(self._running):
            mask = mask[self._tensor(kept)]
            for cache in caches.values():
                cache.reorder_cache(self._tensor(kept))
        self._inputs = {"input_ids": ids, "attention_mask": F.pad(mask, (0, 1), value=1), **caches}

    def _tensor(self, values: list[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self._target.device)


def _row_bytes(target: Target, prompt: int, length: int) -> tuple[int, int]:
    """Estimate what a padded row takes: in all layers' caches, and while one layer runs."""
    config, itemsize = target.info.config, target.placement.dtype.itemsize

    def size(name: str, default: int) -> int:
        value = getattr(config, name, None)
        return value if isinstance(value, int) and value > 0 else default

    hidden, heads = config.hidden_size, size("num_attention_heads", 1)
    head_dim = size("head_dim", hidden // heads)
    linear = list(getattr(config, "layer_types", None) or ()).count("linear_attention")
    state = size("linear_num_value_heads", heads) * size("linear_key_head_dim", head_dim)
    state *= 4 * size("linear_value_head_dim", head_dim)
    keys_and_values = 2 * size("num_key_value_heads", heads) * head_dim * length * itemsize
    cache = linear * state + (config.num_hidden_layers - linear) * keys_and_values
    prefill = prompt * (3 * size("intermediate_size", 4 * hidden) + 16 * hidden + 2 * prompt)
    repeated_heads = 3 * heads * head_dim * length  # under a mask, and while the cache is extended
    return cache, max(prefill, repeated_heads) * itemsize + 12 * config.vocab_size
