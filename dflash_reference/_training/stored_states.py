"""speculators' offline data: a saved dataset of tokens, and each row's file of hidden states."""

import contextlib
import itertools
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from .._base.errors import InputError, RunError
from .._base.heartbeat import beat
from .._data.counts import BadRow, Counts
from .._data.tables import reading
from .._data.token_store import Sample, TokenStore
from .._settings.fields import as_paths
from .._settings.training import TrainConfig
from .._target.model import HiddenStates
from .extracted import BadStates, ExtractedSource, StatesReader
from .plan import Plan
from .sources import HiddenStateSource, with_memory
from .validation import Reference

_log = logging.getLogger(__name__)

_COLUMNS = ["input_ids", "loss_mask"]
_WRITER = "`speculators generate-offline-data`"


class StoredStates:
    """Reads the rows that have a file, in place of our data readers, and then their files."""

    def __init__(self, config: TrainConfig) -> None:
        if config.validation_data or config.validation_split:
            raise InputError(
                "validation needs a target that answers, and --hidden-states names files: give it "
                "a server's address, or run `eval` after training"
            )
        self._config, self._folder = config, Path(os.path.expanduser(config.hidden_states or ""))
        self._rows: list[int] = []  # of the dataset, for each sample

    def read_samples(self, vocab_size: int, max_length: int, scratch: Path | None) -> TokenStore:
        """Take the dataset's tokens as they are: no chat template or tokenizer has a part."""
        counts = Counts(self._config.skip_malformed)
        samples = self._samples(vocab_size, max_length, counts)
        store = TokenStore(samples, counts, vocab_size, scratch)
        if not counts.samples:
            raise InputError(f"nothing to learn from: {'; '.join(counts.reasons()) or 'no rows'}")
        _log.info("Data: %s", counts.summary())
        for line in counts.reasons():
            _log.warning("  %s", line)
        return store

    def _samples(self, vocab_size: int, max_length: int, counts: Counts) -> Iterator[Sample]:
        files = {path.name for path in self._folder.glob(_file_name("*"))}
        if not files:
            raise InputError(
                f"--hidden-states {self._folder} is neither a folder with {_file_name('N')}, as "
                f"{_WRITER} writes, nor an address such as http://HOST:PORT/v1"
            )
        name = ", ".join(as_paths(self._config.data))
        for number, row in enumerate(_token_rows(name)):
            counts.read += 1
            place = f"{name}, row {number + 1}"
            if _file_name(number) not in files:
                counts.skipped.add("it has no file of hidden states", place)
                continue
            try:
                whole = _sample_of(row, vocab_size)
            except BadRow as error:
                counts.refuse(error, place)
                continue
            sample = Sample(whole.ids[:max_length], whole.supervised[:max_length])
            if not sample.anchor_candidates().size:
                reason = f"no two supervised tokens in a row within --max-length {max_length}"
                counts.skipped.add(reason, place)
                continue
            if len(whole) > max_length:
                counts.cut.add(f"longer than --max-length {max_length}", place)
            counts.used = counts.samples = counts.used + 1
            counts.tokens += len(sample)
            counts.supervised_tokens += int(sample.supervised.sum())
            counts.digest.update(whole.ids.tobytes() + whole.supervised.tobytes())
            self._rows.append(number)
            yield sample

    def require_taps(self, plan: Plan) -> None:
        if plan.config.taps is None and plan.config.init is None:
            depth = plan.drafter.num_target_layers
            raise InputError(
                "the files do not tell which layers they hold, so give --taps: each of the "
                "server's layer ids but the last, minus one. With speculators' defaults, that is "
                f"--taps 1,{depth // 2 - 1},{depth - 4}"
            )

    def load(self, plan: Plan) -> "StoredStates":
        """Load what is needed of the target, and check the first file."""
        self._plan, self._reader = plan, StatesReader(plan)
        self.embed_and_head = self._reader.outer.embed_and_head
        self.fingerprint = self._reader.outer.fingerprint()
        try:
            self._load_states(0)
        except BadStates as error:
            raise InputError(f"{error}: check --data, --target and --taps") from None
        _log.info("The files are taken to hold vLLM's layers %s", self._reader.layer_ids)
        if plan.config.report:
            _log.info("No target answers, so the report compares drafts with the data's answers")
        return self

    def opened(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def sources(self) -> Sequence[HiddenStateSource]:
        source = ExtractedSource(self._plan, lambda indices: list(map(self._fetch, indices)))
        return with_memory(self._plan, [source] * len(self._plan.target_devices))

    def answers(self, prompts: list[list[int]]) -> list[Reference]:
        """Return the data's own answers. `prompts` must be those of the run's first samples."""
        plan, answers = self._plan, []
        for position, prompt in enumerate(prompts):
            sample, start = plan.sample_at(position), len(prompt)
            length = 1 + len(list(itertools.takewhile(bool, sample.supervised[start + 1 :])))
            tokens = sample.ids[start : start + min(length, plan.config.validation_tokens)]
            taps = self._reader.taps(self._load_states(plan.schedule.sample_at(position)))
            answers.append(Reference(prompt, tokens.tolist(), taps))
        return answers

    def _fetch(self, index: int) -> HiddenStates:
        beat()
        try:
            return self._reader.for_training(self._load_states(index))
        except BadStates as error:
            raise RunError(f"{error}. Remedy: delete it, and have {_WRITER} write it") from None

    def _load_states(self, index: int) -> Tensor:
        file = self._folder / _file_name(self._rows[index])
        return self._reader.load(file, self._plan.samples[index].ids.tolist())


def _file_name(row: int | str) -> str:
    return f"hs_{row}.safetensors"


def _token_rows(name: str) -> Iterator[dict[str, Any]]:
    import datasets

    with reading(f"{name} as the dataset of `speculators prepare-data`"):
        dataset = datasets.load_from_disk(os.path.abspath(os.path.expanduser(name)))
        if not set(_COLUMNS) <= set(dataset.column_names):
            raise ValueError(f"it must be one table with {' and '.join(_COLUMNS)}")
        yield from dataset.select_columns(_COLUMNS).with_format("numpy")


def _sample_of(row: dict[str, Any], vocab_size: int) -> Sample:
    ids, mask = (np.asarray(row[name]) for name in _COLUMNS)
    if ids.ndim != 1 or ids.shape != mask.shape or not np.isin(mask, (0, 1)).all():
        raise BadRow("loss_mask must hold a 0 or 1 for each of input_ids")
    if ids.dtype.kind not in "iu" or ((ids < 0) | (ids >= vocab_size)).any():
        raise BadRow(f"input_ids must be whole numbers below the {vocab_size} embedding rows")
    return Sample(ids.astype(np.int32), mask.astype(np.bool_))
