"""One run: find the rows without answers, have them answered, and write the output."""

import contextlib
import hashlib
import itertools
import json
import logging
import tempfile
import time
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Protocol

from .._base.errors import InputError, writing
from .._base.files import locked_folder
from .._data.counts import BadRow
from .._data.files import MAX_ROW_CHARACTERS, NOT_TEXT, TOO_LONG, is_text
from .._data.rows import Conversation
from .._data.sources import Source, open_source
from .._settings.regenerate import RegenerateConfig
from .journal import DEFAULT_DTYPE, Entry, Journal, as_line, cannot_resume
from .output import Output, output_row
from .rewrite import Rewrite
from .summary import Regeneration, RowTally

_log = logging.getLogger(__name__)


class PendingRows:
    """Spools unanswered rows to a temporary file: pipes work, and later edits do no harm."""

    def __init__(self, folder: Path, files: contextlib.ExitStack) -> None:
        self.has_prompts = False
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        files.callback(self._discard)

    def __iter__(self) -> Iterator[Rewrite]:
        self._file.seek(0)
        for row, digest, place, category, messages, tools, text in map(json.loads, self._file):
            conversation = Conversation(messages, json.loads(place), tools, text, category=category)
            yield Rewrite(row, digest, conversation)

    def fill(self, source: Source, limit: int | None, journal: Journal, tally: RowTally) -> None:
        counts, last, taken = tally.counts, 0, 0
        for conversation in itertools.islice(source.read(counts, need_answers=False), limit):
            row, place, taken = counts.read, conversation.source, taken + 1
            content = [conversation.messages, conversation.tools, conversation.text]
            text = json.dumps(content, sort_keys=True, ensure_ascii=False, default=str)
            if not is_text(text):
                counts.refuse(BadRow(NOT_TEXT), place)
                continue
            _check_unanswered(journal, range(last + 1, row))
            counts.add_unused([name for name in conversation.unused_columns if name != "category"])
            last, digest = row, hashlib.sha256(text.encode()).hexdigest()[:16]
            if (entry := journal.find(row)) is None:
                self.has_prompts |= not Rewrite(row, digest, conversation).is_done
                # Twice JSON, as a file's name need not be UTF-8.
                line = as_line([row, digest, json.dumps(place), conversation.category, *content])
                self._file.write(line)
            elif entry.digest == digest:
                tally.add(entry, place)
            else:
                raise cannot_resume(f"--data changed: {place} is not the row that was answered")
        if taken != limit:
            _check_unanswered(journal, range(last + 1, journal.last_row + 1))
        self._file.flush()

    def _discard(self) -> None:
        with contextlib.suppress(OSError):  # on a full disk, closing fails to flush once more
            self._file.close()


def _check_unanswered(journal: Journal, absent_rows: Iterable[int]) -> None:
    if entry := next(filter(None, map(journal.find, absent_rows)), None):
        raise cannot_resume(f"--data changed: row {entry.row} was answered, and is gone")


class Engine(Protocol):
    def answer(self, rows: Iterator[Rewrite]) -> Generator[Rewrite, None, None]:
        """Yield each row when it is done, in any order. Only a few are held at a time."""


class Regenerator:
    def __init__(self, config: RegenerateConfig) -> None:
        self._config, self._source = config, open_source(config, config.data)
        self._output = Output(config.out, self._source)
        self._tally = RowTally(config.skip_malformed)
        self._started: float | None = None

    def run(self) -> Regeneration:
        output, tally = self._output, self._tally
        with contextlib.ExitStack() as stack:
            stack.enter_context(locked_folder(output.progress))
            journal = Journal(output.progress / "journal", stack)
            output.check_replaceable(journal)
            self._require_settings(journal)
            with writing(f"the prompts to {output.progress}"):
                pending = PendingRows(output.progress, stack)
                pending.fill(self._source, self._config.limit, journal, tally)
            if tally.rewritten:
                _log.info("Resuming: %s rows have their answers", f"{tally.rewritten:,}")
            try:
                if pending.has_prompts or tally.rewritten:
                    self._answer(pending, journal)
                result = self._result()
                if result.rewritten:
                    output.write(journal, tally.counts.read)
            except BaseException as error:
                if journal.last_row:
                    error.add_note(str(self._result()))
                    error.add_note("Finished rows are kept: run the same command to go on.")
                raise
        if not result.rewritten and not pending.has_prompts:
            raise InputError("nothing to write: no row has a prompt to answer")
        if not result.rewritten and not result.remaining:
            raise InputError(f"nothing to write: {'; '.join(result.reasons)}")
        return result

    def _require_settings(self, journal: Journal) -> None:
        settings = self._config.lasting()
        if (default := journal.recall(DEFAULT_DTYPE)) and settings.get("dtype") == default:
            del settings["dtype"]  # naming it changes nothing
        journal.require(settings)

    def _result(self) -> Regeneration:
        seconds = 0.0 if self._started is None else time.monotonic() - self._started
        return self._tally.result(self._output.path, seconds)

    def _answer(self, pending: PendingRows, journal: Journal) -> None:
        def prompts() -> Iterator[Rewrite]:
            for row in pending:
                if row.is_done:
                    self._settle(row, journal)
                else:
                    yield row

        with contextlib.ExitStack() as stack:
            rows = prompts()
            if pending.has_prompts:
                answered = self._start_engine(journal, stack).answer(rows)
                rows = stack.enter_context(contextlib.closing(answered))
            self._started = time.monotonic()
            for row in rows:
                self._settle(row, journal)

    def _start_engine(self, journal: Journal, stack: contextlib.ExitStack) -> Engine:
        if self._config.server:
            from .served import ServedEngine

            return ServedEngine(self._config, stack)

        import numpy  # noqa: F401  # torch would swallow a Ctrl-C that came while it imports this

        from .local import LocalEngine

        return LocalEngine(self._config, journal)

    def _settle(self, row: Rewrite, journal: Journal) -> None:
        """Count a row, and journal it if answered. Asking again for the others costs little."""
        tally, place = self._tally, row.conversation.source
        output = output_row(row, self._config.thinking)
        tally.add_tokens(row.tokens)
        if row.failure:
            tally.fail(row.failure, place)
        elif row.refusal or len(as_line(output).decode()) > MAX_ROW_CHARACTERS:
            tally.refuse(row.refusal or TOO_LONG, place, "tools" in output)
        else:
            journal.add(entry := Entry(row.row, row.digest, row.answers, row.changes, output))
            tally.add(entry, place)
            tally.new_rows += row.answers > 0
        if self._config.on_row:
            self._config.on_row(tally.settled, tally.counts.read)
