"""What a run needs of its target, whether that runs in this process, on a server or not at all."""

import contextlib
from collections.abc import Sequence
from typing import Any, Protocol

from .._drafters.backbone import EmbedAndHead
from .._target.checksums import hash_weights
from .._target.fingerprint import fingerprint_weights
from .pipeline import load_targets
from .plan import Plan
from .sources import HiddenStateSource, OpenSources
from .state_cache import with_disk_cache
from .validation import Reference, answer_live


class Provider(Protocol):
    embed_and_head: EmbedAndHead
    fingerprint: dict[str, Any]  # of the target's weights, as far as they are loaded

    def opened(self) -> contextlib.AbstractContextManager[None]:
        """Hold what the sources and `answers` need, such as a connection, and tidy up after."""

    def sources(self) -> Sequence[HiddenStateSource]:
        """Open a source for each target thread."""

    def answers(self, prompts: list[list[int]]) -> list[Reference]:
        """Return the greedy answers to the prompts, with their taps."""


class LoadedTarget:
    """The whole target, loaded on each of its devices."""

    def __init__(self, plan: Plan, open_sources: OpenSources) -> None:
        self._plan, self._open_sources, self._targets = plan, open_sources, load_targets(plan)
        self._first = self._targets[plan.target_devices[0]]
        self.embed_and_head = self._first.embed_and_head
        self.fingerprint: dict[str, Any] = fingerprint_weights(self._first)

    def opened(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def sources(self) -> Sequence[HiddenStateSource]:
        sources = self._open_sources(self._plan, self._targets)
        return with_disk_cache(self._plan, sources, lambda: hash_weights(self._first.model))

    def answers(self, prompts: list[list[int]]) -> list[Reference]:
        return [answer_live(self._plan, self._first, prompt) for prompt in prompts]
