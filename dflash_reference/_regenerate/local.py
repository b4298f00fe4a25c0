"""Answers from a target that is loaded in this process."""

import logging
from collections.abc import Generator, Iterator

from .._base.devices import dtype_name, make_current
from .._base.errors import InputError
from .._decoding.answering import open_batcher
from .._decoding.batcher import Request
from .._decoding.sampler import Sampler
from .._settings.regenerate import RegenerateConfig
from .._target.fingerprint import fingerprint_files, fingerprint_weights
from .._target.info import TargetInfo
from .._target.model import Target
from .._target.placement import place_for_decoding
from .journal import DEFAULT_DTYPE, Journal
from .rewrite import Rewrite

_log = logging.getLogger(__name__)


class LocalEngine:
    def __init__(self, config: RegenerateConfig, journal: Journal) -> None:
        """Load the target, and raise if the journal's rows come from another one."""
        self._config = config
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
        """Yield rows as they end. A row's next turn joins the queue when the one before ends."""
        config, asked = self._config, dict[Request, Rewrite]()
        sampler = Sampler(config.temperature, config.top_p, config.top_k)
        batcher = open_batcher(self._target, sampler, config.batch_size)

        def ask_or_yield(row: Rewrite) -> Iterator[Rewrite]:
            if not row.is_done and (request := self._request(row)):
                asked[request] = row
                batcher.waiting.append(request)
            else:
                yield row

        try:
            while True:
                wanted = len(asked) + batcher.wanted
                while len(asked) < wanted and (row := next(rows, None)):
                    yield from ask_or_yield(row)
                if not asked:
                    return
                for request in batcher.step():
                    self._take(request, row := asked.pop(request))
                    yield from ask_or_yield(row)
        finally:
            batcher.release()

    def _request(self, row: Rewrite) -> Request | None:
        conversation = row.conversation.with_empty_answer()
        try:
            ids = self._target.info.chat.prompt_ids(conversation)
        except InputError as error:
            row.refuse(str(error).removeprefix(f"{conversation.source}: "))
            return None
        room = self._config.max_new_tokens
        if self._positions and (room := min(room, self._positions - len(ids))) < 1:
            row.refuse(f"the prompt fills the target's {self._positions:,} positions")
            return None
        return Request(ids, room, row.seed(self._config.seed))

    def _take(self, request: Request, row: Rewrite) -> None:
        if request.has_failed:
            row.fail("memory ran out, even with this prompt alone")
            return
        tokens, is_cut = request.answer, request.stop is None
        answer = self._target.info.chat.as_answer(
            row.conversation, request.prompt, tokens if is_cut else tokens[:-1], request.stop
        )
        row.answer(answer, len(tokens), is_cut)


def _note_default(dtype: str, journal: Journal) -> None:
    """Record the default dtype, and warn if the run has moved to a device with another."""
    if (first := journal.remember(DEFAULT_DTYPE, dtype)) != dtype:
        _log.warning(
            f"This run began in {first}, and goes on in {dtype}, the default of this device. "
            f"To keep the precision, give --dtype {first}."
        )
