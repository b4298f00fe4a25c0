"""Where a run's samples come from: counts for each dataset, and the place of each prompt."""

import array
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .messages import Message
from .rows import Conversation


@dataclass
class DatasetCounts:
    name: str
    rows_read: int = 0
    rows_used: int = 0
    samples: int = 0
    tokens: int = 0
    supervised_tokens: int = 0


class Origins:
    """Holds about 30 bytes for each prompt: its hash, and its place without the file's name."""

    def __init__(self, dataset_names: Sequence[str] = (), part_names: Sequence[str] = ()) -> None:
        self.datasets, self._part_names = list(map(DatasetCounts, dataset_names)), part_names
        self._hashes, self._starts = array.array("q"), array.array("q")  # starts in `_places`
        self._places = bytearray()

    def add_prompts(self, hashes: Sequence[int], part: int, place: str) -> None:
        self._hashes.extend(hashes)
        self._starts.extend([len(self._places)] * len(hashes))
        line = f"{part} {place.removeprefix(self._part_names[part])}\n"
        self._places += line.encode()

    def buffers(self) -> dict[str, Any]:
        return {"prompt_hashes": self._hashes, "starts": self._starts, "places": self._places}

    def restore(self, buffers: Mapping[str, bytes]) -> None:
        self._hashes.frombytes(buffers["prompt_hashes"])
        self._starts.frombytes(buffers["starts"])
        self._places += buffers["places"]

    def describe_overlap(self, held_out: Sequence[Conversation]) -> list[str]:
        """Name the prompts that the training data has too, each with its first place there."""
        hashes, lines = np.frombuffer(self._hashes, np.int64), []
        for conversation in held_out:
            asked = [*conversation.prompt, {"role": "assistant"}] if conversation.messages else []
            *_, own = prompt_hashes(asked, conversation.text)
            if (found := np.flatnonzero(hashes == own)).size:
                lines.append(f"  {conversation.source} is {self._place(int(found[0]))}")
        count = f"{len(lines)} of {len(held_out)} prompts are in the training data"
        return [f"{count}, which flatters the drafter:", *lines] if lines else []

    def _place(self, prompt: int) -> str:
        start = self._starts[prompt]
        part, rest = self._places[start : self._places.index(b"\n", start)].decode().split(" ", 1)
        return self._part_names[int(part)] + rest


def prompt_hashes(messages: Iterable[Message], text: str | None) -> Iterator[int]:
    """Hash plain text, or what leads up to each answer, whatever its case and spacing.

    Earlier answers are left out, since `regenerate` rewrites them.
    """
    digest = hashlib.sha256()
    if text is not None:
        messages = [{"role": "text", "content": text}, {"role": "assistant"}]
    for message in messages:
        if message["role"] == "assistant":
            yield int.from_bytes(digest.digest()[:8], signed=True)
        else:
            words = " ".join(message["content"].casefold().split())
            digest.update(f"{message['role']}\n{words}\n".encode(errors="replace"))
