"""The rows that still need answers. One pass over the data finds them, before anything slow."""

import contextlib
import hashlib
import itertools
import json
import tempfile
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from .._data.counts import BadRow
from .._data.files import NOT_TEXT, is_text
from .._data.rows import Conversation
from .._data.sources import Source
from .._errors import writing
from .journal import Journal, as_line, cannot_resume
from .ledger import Ledger
from .rewrite import Rewrite


class Backlog:
    """Kept in a nameless file, so that pipes work, and later edits to the data do no harm."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.has_prompts = False

    @classmethod
    @contextlib.contextmanager
    def of(
        cls, source: Source, limit: int | None, journal: Journal, ledger: Ledger
    ) -> Iterator["Backlog"]:
        folder = journal.path.parent
        with contextlib.ExitStack() as files:
            with writing(f"the prompts to {folder}"):
                backlog = cls(file := tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
                files.callback(_discard, file)
                backlog._fill(source, limit, journal, ledger)
                file.flush()
            yield backlog

    def __iter__(self) -> Iterator[Rewrite]:
        self._file.seek(0)
        for row, digest, place, messages, tools, text in map(json.loads, self._file):
            yield Rewrite(row, digest, Conversation(messages, json.loads(place), tools, text))

    def _fill(self, source: Source, limit: int | None, journal: Journal, ledger: Ledger) -> None:
        counts, last, taken = ledger.counts, 0, 0
        for conversation in itertools.islice(source.read(counts, need_answers=False), limit):
            row, place, taken = counts.read, conversation.source, taken + 1
            content = [conversation.messages, conversation.tools, conversation.text]
            text = json.dumps(content, sort_keys=True, ensure_ascii=False, default=str)
            if not is_text(text):
                counts.refuse(BadRow(NOT_TEXT), place)
                continue
            _check_unanswered(journal, range(last + 1, row))
            counts.add_unused(conversation.unused_columns)
            last, digest = row, hashlib.sha256(text.encode()).hexdigest()[:16]
            if (entry := journal.find(row)) is None:
                self.has_prompts |= not Rewrite(row, digest, conversation).is_done
                # Twice JSON, as a file's name need not be UTF-8.
                self._file.write(as_line([row, digest, json.dumps(place), *content]))
            elif entry.digest == digest:
                ledger.add(entry, place)
            else:
                raise cannot_resume(f"--data changed: {place} is not the row that was answered")
        if taken != limit:
            _check_unanswered(journal, range(last + 1, journal.last_row + 1))


def _check_unanswered(journal: Journal, absent_rows: Iterable[int]) -> None:
    if entry := next(filter(None, map(journal.find, absent_rows)), None):
        raise cannot_resume(f"--data changed: row {entry.row} was answered, and is gone")


def _discard(file: BinaryIO) -> None:
    with contextlib.suppress(OSError):  # on a full disk, closing fails to flush once more
        file.close()
