"""Fills the token store that a run trains on."""

import logging
from pathlib import Path

from .._data.counts import Counts
from .._data.sources import Source
from .._data.token_store import TokenStore
from .._data.tokenize import tokenize
from .._target.info import TargetInfo

_log = logging.getLogger(__name__)


def tokenize_to_store(
    data: Source, target: TargetInfo, max_length: int, scratch: Path | None = None
) -> TokenStore:
    counts = Counts(data.skip_malformed)
    placed = tokenize(data.read(counts, need_answers=True), target.chat, max_length, counts)
    samples = TokenStore((each for _, each in placed), counts, target.config.vocab_size, scratch)
    _log.info("Data: %s", counts.summary())
    for line in counts.reasons():
        _log.warning("  %s", line)
    return samples
