"""Requests for answers, and what all ways of batching them have in common."""

import abc
import collections
import logging
import random
from collections.abc import Sequence

import torch
from torch import Tensor

from .._base.devices import on_device
from .._base.heartbeat import beat
from .._target.model import Target
from .sampler import Sampler

_log = logging.getLogger(__name__)

_BATCHES_BEFORE_GROWING = 16  # after memory ran out, which a few long prompts may have caused


class Request:
    """A prompt and its answer so far. Token k is drawn with the seed's k-th random number."""

    def __init__(self, prompt: list[int], max_new_tokens: int, seed: int = 0) -> None:
        self.prompt, self.ids, self.seed = prompt, list(prompt), seed
        self.max_length = len(prompt) + max_new_tokens
        self.stop: int | None = None  # the stop token, if `ids` end in one
        self.is_done = self.has_failed = False  # it fails if memory is too small for it alone
        self.states: Tensor | None = None  # [max_length, (taps + 1) * hidden], on the host
        self._stream = random.Random(seed)
        self.quantile = self._stream.random()

    @property
    def answer(self) -> list[int]:
        """The new tokens, with the stop token."""
        return self.ids[len(self.prompt) :]

    @property
    def remaining(self) -> int:
        return self.max_length - len(self.ids)

    def append(self, token: int, is_stop: bool) -> None:
        self.ids.append(token)
        self.stop, self.quantile = token if is_stop else None, self._stream.random()
        self.is_done = is_stop or len(self.ids) == self.max_length


class Batcher(abc.ABC):
    """Answers the requests in `waiting`, to which more may be added between steps."""

    def __init__(self, target: Target, sampler: Sampler, max_rows: int) -> None:
        self.waiting: collections.deque[Request] = collections.deque()
        self._running: list[Request] = []
        self._target, self._sampler, self._stop_tokens = target, sampler, target.stop_tokens
        self._max_rows = self._given_rows = max_rows
        self._done_at_this_size = 0

    @property
    def is_idle(self) -> bool:
        return not (self.waiting or self._running)

    @property
    @abc.abstractmethod
    def wanted(self) -> int:
        """How many more requests should wait, for the batches to be full."""

    @torch.no_grad()
    def step(self) -> list[Request]:
        """Work on the batch, and return the requests that are done now."""
        beat()
        ran_out = False
        try:
            with on_device(self._target.device):
                self._advance()
        except torch.OutOfMemoryError:
            ran_out = True  # not handled here, as the traceback holds on to the memory
        if ran_out:
            self._shrink()
        done = [request for request in self._running if request.is_done]
        self._running = [request for request in self._running if not request.is_done]
        if ran_out:
            self.release()
        self._done_at_this_size += len(done)
        if self._done_at_this_size >= _BATCHES_BEFORE_GROWING * self._max_rows:
            self._resize(min(2 * self._max_rows, self._given_rows))
        return done

    def release(self) -> None:
        """Free the KV cache. Running requests keep their tokens, and wait for a new prefill."""
        self.waiting.extendleft(reversed(self._running))
        self._running = []
        self._drop_cache()
        torch.cuda.empty_cache()

    @abc.abstractmethod
    def _advance(self) -> None:
        """Move requests from `waiting` to `_running`, and append to those."""

    @abc.abstractmethod
    def _drop_cache(self) -> None: ...

    def _append_next(self, requests: Sequence[Request], logits: Tensor) -> None:
        if self._sampler.temperature:
            tokens = self._sampler.sample_at(logits, [request.quantile for request in requests])
        else:
            tokens = logits.argmax(-1)
        for request, token in zip(requests, tokens.tolist(), strict=True):
            request.append(token, token in self._stop_tokens)

    def _shrink(self) -> None:
        """Halve the batch after memory ran out. Only a request that was tried alone fails."""
        if self._max_rows > 1:
            self._resize(max(len(self._running) // 2, 1))
            _log.warning("Memory ran out, so going on with %d prompt(s) at once.", self._max_rows)
            return
        (request,) = self._running
        request.has_failed, request.is_done = not request.is_done, True
        self._resize(self._given_rows)

    def _resize(self, rows: int) -> None:
        self._max_rows, self._done_at_this_size = rows, 0
