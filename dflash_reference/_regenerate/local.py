"""Answers from a target that is loaded in this process."""

import dataclasses
import itertools
import logging
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

import torch

from .._base.devices import dtype_name, make_current
from .._base.errors import InputError
from .._decoding.generation import Completion, complete
from .._decoding.sampler import Sampler
from .._settings.regenerate import BATCH_SIZE, RegenerateConfig
from .._target.fingerprint import fingerprint_files, fingerprint_weights
from .._target.info import TargetInfo
from .._target.model import Target
from .._target.placement import place_for_decoding
from .journal import DEFAULT_DTYPE, Journal
from .rewrite import Rewrite

_log = logging.getLogger(__name__)

_BATCHES_SORTED_TOGETHER = 16


class _Prompt(NamedTuple):
    row: Rewrite
    ids: list[int]
    room: int  # for new tokens


class LocalEngine:
    def __init__(self, config: RegenerateConfig, journal: Journal) -> None:
        """Load the target, and raise if the journal's rows come from another one."""
        self._config, self._batch_size = config, config.batch_size or BATCH_SIZE
        info = TargetInfo(config.target, config.trust_remote_code, config.thinking)
        journal.require(fingerprint_files(info))
        placement = place_for_decoding(info, config)
        if config.dtype is None:
            _note_default(dtype_name(placement.dtype), journal)
        info.check_kernels(placement.devices, config.allow_slow_kernels)
        make_current(placement.device)
        self._target = Target.load(info, placement)
        journal.require(fingerprint_weights(self._target))
        self._positions: int | None = getattr(info.config, "max_position_embeddings", None)

    def answer(self, rows: Iterator[Rewrite]) -> Generator[Rewrite, None, None]:
        """Yield rows as they end. Each round answers one turn of a pool, and then refills it."""
        pool: list[Rewrite] = []
        size = _BATCHES_SORTED_TOGETHER * self._batch_size
        while pool := [*pool, *itertools.islice(rows, size - len(pool))]:
            prompts = list(filter(None, map(self._prompt, pool)))
            yield from (row for row in pool if row.is_done)
            prompts.sort(key=lambda prompt: -len(prompt.ids))  # memory runs out early, if at all
            for _, alike in itertools.groupby(prompts, key=lambda prompt: prompt.room):
                yield from self._answer_in_batches(list(alike))
            pool = [row for row in pool if not row.is_done]

    def _prompt(self, row: Rewrite) -> _Prompt | None:
        # An empty answer marks where the prompt ends, even if the turn before is an answer too.
        messages = [*row.conversation.messages, {"role": "assistant", "content": ""}]
        conversation = dataclasses.replace(row.conversation, messages=messages)
        try:
            ids = self._target.info.chat.prompt_ids(conversation)
        except InputError as error:
            row.refuse(str(error).removeprefix(f"{conversation.source}: "))
            return None
        room = self._config.max_new_tokens
        if self._positions and (room := min(room, self._positions - len(ids))) < 1:
            row.refuse(f"the prompt fills the target's {self._positions:,} positions")
            return None
        return _Prompt(row, ids, room)

    def _answer_in_batches(self, prompts: list[_Prompt]) -> Iterator[Rewrite]:
        size, chat = self._batch_size, self._target.info.chat
        while batch := prompts[:size]:
            if (completions := self._complete(batch)) is not None:
                for (row, prompt_ids, _), (ids, stop) in zip(batch, completions, strict=True):
                    answer = chat.as_answer(row.conversation, prompt_ids, ids, stop)
                    row.answer(answer, len(ids) + (stop is not None), is_cut=stop is None)
            elif len(batch) > 1:
                size = len(batch) // 2
                _log.warning("Memory ran out, so trying %d prompt(s): lower --batch-size.", size)
                continue
            else:
                batch[0].row.fail("memory ran out, even with this prompt alone")
                size = self._batch_size
            del prompts[: len(batch)]
            yield from (prompt.row for prompt in batch if prompt.row.is_done)

    def _complete(self, batch: Sequence[_Prompt]) -> list[Completion] | None:
        """Generate a batch's answers, or return None if memory runs out."""
        config, prompts = self._config, [each.ids for each in batch]
        sampler = Sampler(config.temperature, config.top_p, config.top_k)
        seeds = [each.row.seed(config.seed) for each in batch]
        try:
            return complete(self._target, prompts, batch[0].room, sampler, seeds)
        except torch.OutOfMemoryError:
            return None


def _note_default(dtype: str, journal: Journal) -> None:
    """Record the default dtype, and warn if the run has moved to a device with another."""
    if (first := journal.remember(DEFAULT_DTYPE, dtype)) != dtype:
        _log.warning(
            f"This run began in {first}, and goes on in {dtype}, the default of this device. "
            f"To keep the precision, give --dtype {first}."
        )
