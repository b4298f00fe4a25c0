"""What the `data` command shows: the counts, the lengths, and one sample as training sees it."""

import collections
import functools
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .._base.errors import InputError
from .chat import ChatFormat
from .counts import Counts
from .mixing import describe_datasets, mix_of, tokenize_datasets
from .origins import DatasetCounts, Origins
from .schedule import Schedule
from .sources import Source

_BAR_WIDTH = 40
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f⟦⟧]")


@dataclass(frozen=True)
class Summary:
    counts: Counts
    max_length: int
    lengths: dict[int, int]  # samples of up to each power of two, and over half of it
    place: str
    pieces: list[tuple[str, bool]]  # the sample's text, and whether each run is supervised
    datasets: list[DatasetCounts]
    epoch: Schedule

    def as_json(self) -> dict[str, Any]:
        counts, kinds = self.counts, ("cut", "changed", "skipped")
        return {
            "rows_read": counts.read,
            "rows_used": counts.used,
            **{f"rows_{kind}": getattr(counts, kind).rows for kind in kinds},
            "unused_columns": sorted(counts.unused_columns),
            "samples": counts.samples,
            "tokens": counts.tokens,
            "supervised_tokens": counts.supervised_tokens,
            "datasets": list(map(vars, self.datasets)),
            "max_length": self.max_length,
            "samples_up_to_length": self.lengths,
            "sample": [{"text": text, "supervised": learned} for text, learned in self.pieces],
        }

    def as_text(self) -> str:
        most = max(self.lengths.values())
        bars = [
            f"{top // 2 + 1:>7,} to {min(top, self.max_length):<7,} {count:>11,}  "
            + "#" * -(-count * _BAR_WIDTH // most)
            for top, count in self.lengths.items()
        ]
        sample = "".join(
            f"⟦{_escape(text)}⟧" if learned else _escape(text) for text, learned in self.pieces
        )
        lines = [self.counts.summary(), *(f"  {_escape(line)}" for line in self.counts.reasons())]
        datasets = describe_datasets(self.datasets, self.epoch, "an epoch")
        lines += [f"  {_escape(line)}" for line in datasets]
        lines += ["", "Samples by length in tokens", *map(str.rstrip, bars), ""]
        lines += [f"{_escape(self.place)}, with ⟦supervised tokens⟧ marked", sample]
        return "\n".join(lines)


def summarize(
    source: Source,
    chat: ChatFormat,
    max_length: int,
    shown: int,
    weights: Sequence[float] | None = None,
) -> Summary:
    counts, chosen = Counts(source.skip_malformed), None
    by_power: collections.Counter[int] = collections.Counter()
    origins = Origins(source.dataset_names, source.part_names)
    samples = tokenize_datasets(source, chat, max_length, counts, origins)
    for number, (place, sample) in enumerate(samples, start=1):
        by_power[(len(sample) - 1).bit_length()] += 1
        if number == shown:
            chosen = place, zip(sample.ids.tolist(), sample.supervised.tolist(), strict=True)
    if chosen is None:
        raise InputError(f"--sample must be at most {counts.samples}, the number of samples")
    decode = functools.partial(chat.tokenizer.decode, clean_up_tokenization_spaces=False)
    runs = itertools.groupby(chosen[1], key=lambda pair: pair[1])
    pieces = [(decode([token for token, _ in run]), learned) for learned, run in runs]
    lengths = {2**power: by_power[power] for power in range(min(by_power), max(by_power) + 1)}
    epoch = Schedule(counts.samples, counts.samples, 1, 0, mix_of(origins.datasets, weights))
    return Summary(counts, max_length, lengths, chosen[0], pieces, origins.datasets, epoch)


def _escape(text: str) -> str:
    """Escape characters that would drive the terminal, or pass for the marks."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)
