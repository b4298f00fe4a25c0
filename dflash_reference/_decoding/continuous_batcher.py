"""Continuous batching: each pass decodes all running requests, and prefills new ones.

transformers' own draws every row from one generator, and returns no hidden states.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._base.devices import GIB
from .._target.model import Target
from .._target.placement import room_on
from .batcher import Batcher, Request
from .paged_cache import CachedSequence, Chunk, pages_for
from .paged_runner import PagedRunner
from .sampler import Sampler

_MAX_ROWS = {"cpu": 256, "cuda": 2048}
_PASS_TOKENS = {"cpu": 1024, "cuda": 4096}
_LEAST_PASS_TOKENS = 256
_CPU_BYTES = 4 * GIB
# A request is admitted if all can grow by this many tokens, so that few are preempted soon after.
_HEADROOM = 128


class ContinuousBatcher(Batcher):
    """The KV cache grows as needed, up to the free memory. Then the newest requests give way."""

    def __init__(
        self,
        target: Target,
        sampler: Sampler,
        max_rows: int | None,
        runner: PagedRunner,
        keeps_states: bool,
    ) -> None:
        super().__init__(target, sampler, max_rows or _MAX_ROWS[target.device.type])
        self._runner, self._keeps_states, self._frozen = runner, keeps_states, target.embed_and_head
        self._sequences: dict[Request, CachedSequence] = {}  # of the running requests
        self._divide_memory()

    @property
    def wanted(self) -> int:
        return max(self._max_rows - len(self._running) - len(self.waiting), 0)

    def _divide_memory(self) -> None:
        """Give the passes up to a third of the free memory, and the KV cache the rest."""
        config, head = self._target.info.config, self._frozen.head
        free = room_on(head.device, 0, None) if head.is_cuda else _CPU_BYTES
        # The graphs of all buckets take as much as four of the largest.
        activations = 4 * (3 * config.intermediate_size + 8 * config.hidden_size)
        token_bytes = (activations + len(head)) * head.element_size()
        tokens = _PASS_TOKENS[head.device.type]
        while tokens > _LEAST_PASS_TOKENS and tokens * token_bytes > free // 3:
            tokens //= 2
        self._pass_tokens = tokens
        self._max_pages = (free - tokens * token_bytes) // self._runner.cache.page_bytes

    def _drop_cache(self) -> None:
        self._sequences.clear()
        self._runner.reset()
        self._divide_memory()

    def _advance(self) -> None:
        self._admit()
        chunks = self._schedule()
        states = self._runner.run(list(chunks.values()))
        if self._keeps_states:
            self._keep(chunks, states.cpu())
        ready, last_rows, end = [], [], 0
        for request, (sequence, ids) in chunks.items():
            sequence.length += len(ids)
            end += len(ids)
            if sequence.length == len(request.ids):
                ready.append(request)
                last_rows.append(end - 1)
        if ready:
            final = states[torch.tensor(last_rows), -self._frozen.head.shape[1] :]
            self._append_next(ready, self._frozen.logits(final))
        for request in ready:
            if request.is_done:
                self._runner.cache.free(self._sequences.pop(request))

    def _admit(self) -> None:
        """Choose the running requests, so that the cache has room for each one's next token."""
        running, cache = self._running, self._runner.cache
        claimed = sum(map(_claim, running))
        while self.waiting and len(running) < self._max_rows:
            if running and claimed + _claim(self.waiting[0]) > self._max_pages:
                break
            running.append(request := self.waiting.popleft())
            self._sequences[request] = CachedSequence()
            claimed += _claim(request)
        if claimed <= cache.capacity:
            return
        # One request alone may try for more than the limit.
        pages = max(min(claimed + claimed // 4, self._max_pages), _claim(running[0]))
        if pages > cache.capacity:
            self._runner.grow(pages)
        needed = sum(pages_for(len(request.ids)) for request in running)
        while needed > cache.capacity:
            self.waiting.appendleft(request := running.pop())
            cache.free(self._sequences.pop(request))
            needed -= pages_for(len(request.ids))

    def _schedule(self) -> dict[Request, Chunk]:
        """Fill a pass, oldest request first. A new one copies what it shares with an older one."""
        cache, chunks, copies, donor = self._runner.cache, {}, [], None
        room = min(self._pass_tokens, _LEAST_PASS_TOKENS * self._max_rows)
        for request in self._running:
            sequence = self._sequences[request]
            if sequence.length:
                donor = request
            elif donor and (shared := self._share_prefix(donor, request)):
                sequence.length = shared
                copies.append((self._sequences[donor], sequence))
            ids = request.ids[sequence.length : sequence.length + room]
            cache.reserve(sequence, sequence.length + len(ids))
            chunks[request] = Chunk(sequence, ids)
            if not (room := room - len(ids)) or not donor:  # the first one has the system prompt
                break
        if copies:
            cache.copy(copies)
        return chunks

    def _share_prefix(self, donor: Request, request: Request) -> int:
        """Count the donor's cached tokens that `request` begins with, and copy their states."""
        shared = _common_length(donor.ids[: self._sequences[donor].length], request.ids[:-1])
        if donor.states is not None:
            _states_of(request, donor.states)[:shared] = donor.states[:shared]
        return shared

    def _keep(self, chunks: dict[Request, Chunk], states: Tensor) -> None:
        parts = states.split([len(chunk.ids) for chunk in chunks.values()])
        for (request, (sequence, _)), part in zip(chunks.items(), parts, strict=True):
            _states_of(request, part)[sequence.length : sequence.length + len(part)] = part


def _claim(request: Request) -> int:
    return pages_for(min(len(request.ids) + _HEADROOM, request.max_length))


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (a, b) in pairs if a != b), min(len(first), len(second)))


def _states_of(request: Request, like: Tensor) -> Tensor:
    if request.states is None:
        request.states = like.new_zeros(request.max_length, like.shape[1])
    return request.states
