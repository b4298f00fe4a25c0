"""One run: find the rows without answers, have them answered, and write the output."""

import contextlib
import logging
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any, Protocol

from .._data.files import MAX_ROW_CHARACTERS, TOO_LONG
from .._data.sources import Source
from .._errors import InputError
from .._run.folder import RunFolder
from .backlog import Backlog
from .journal import Entry, Journal, as_line
from .ledger import Ledger, Regeneration
from .output import Output
from .rewrite import Rewrite
from .settings import DEFAULT_DTYPE, Decoding, InProcess, Served

_log = logging.getLogger(__name__)


class Engine(Protocol):
    def answer(self, rows: Iterator[Rewrite]) -> Generator[Rewrite, None, None]:
        """Yield each row when it is done, in any order. Only a few are held at a time."""


class Job:
    def __init__(
        self,
        source: Source,
        output: Output,
        decoding: Decoding,
        engine: InProcess | Served,
        on_row: Callable[[int, int], None] | None,
    ) -> None:
        self._source, self._output, self._on_row = source, output, on_row
        self._decoding, self._engine = decoding, engine
        self._ledger = Ledger(bool(source.skip_malformed))
        self._started: float | None = None

    def run(self, limit: int | None) -> Regeneration:
        output, ledger = self._output, self._ledger
        with contextlib.ExitStack() as stack:
            stack.enter_context(RunFolder(output.progress).claimed(resume=True))
            journal = stack.enter_context(Journal.opened(output.progress / "journal"))
            output.check_replaceable(journal)
            self._require_settings(journal)
            backlog = stack.enter_context(Backlog.of(self._source, limit, journal, ledger))
            if ledger.rewritten:
                _log.info("Resuming: %s rows have their answers", f"{ledger.rewritten:,}")
            try:
                if backlog.has_prompts or ledger.rewritten:
                    self._answer(backlog, journal)
                result = self._result()
                if result.rewritten:
                    output.write(journal, ledger.counts.read)
            except BaseException as error:
                if journal.last_row:
                    error.add_note(str(self._result()))
                    error.add_note("Finished rows are kept: run the same command to go on.")
                raise
        if not result.rewritten and not (backlog.has_prompts and result.remaining):
            why = (
                "; ".join(result.reasons)
                if backlog.has_prompts
                else "no row has a prompt to answer"
            )
            raise InputError(f"nothing to write: {why}")
        return result

    def _require_settings(self, journal: Journal) -> None:
        settings = self._engine.writer | self._decoding.stored()
        if (default := journal.recall(DEFAULT_DTYPE)) and settings.get("dtype") == default:
            del settings["dtype"]  # naming it changes nothing
        journal.require(settings)

    def _result(self) -> Regeneration:
        seconds = 0.0 if self._started is None else time.monotonic() - self._started
        return self._ledger.result(self._output.path, seconds)

    def _answer(self, backlog: Backlog, journal: Journal) -> None:
        def prompts() -> Iterator[Rewrite]:
            for row in backlog:
                if row.is_done:
                    self._settle(row, journal)
                else:
                    yield row

        with contextlib.ExitStack() as stack:
            rows = prompts()
            if backlog.has_prompts:
                answered = self._start_engine(journal, stack).answer(rows)
                rows = stack.enter_context(contextlib.closing(answered))
            self._started = time.monotonic()
            for row in rows:
                self._settle(row, journal)

    def _start_engine(self, journal: Journal, stack: contextlib.ExitStack) -> Engine:
        if isinstance(self._engine, Served):
            from .served import ServedEngine

            return stack.enter_context(ServedEngine.connected(self._engine, self._decoding))

        import numpy  # noqa: F401  # torch would swallow a Ctrl-C that came while it imports this

        from .local import LocalEngine

        return LocalEngine(self._engine, self._decoding, journal)

    def _settle(self, row: Rewrite, journal: Journal) -> None:
        """Only answers are kept. The next run asks again for the rest, which costs little."""
        ledger, place, output = self._ledger, row.conversation.source, _output_of(row)
        ledger.add_tokens(row.tokens)
        if row.failure:
            ledger.fail(row.failure, place)
        elif row.refusal or len(as_line(output).decode()) > MAX_ROW_CHARACTERS:
            ledger.refuse(row.refusal or TOO_LONG, place)
        else:
            journal.add(entry := Entry(row.row, row.digest, row.answers, row.changes, output))
            ledger.add(entry, place)
            ledger.new_rows += row.answers > 0
        if self._on_row:
            self._on_row(ledger.settled, ledger.counts.read)


def _output_of(row: Rewrite) -> dict[str, Any]:
    conversation = row.conversation
    if conversation.text is not None:
        return {"row": row.row, "text": conversation.text}
    tools = {"tools": conversation.tools} if conversation.tools else {}
    return {"row": row.row, "messages": conversation.messages, **tools}
