"""Answers from an OpenAI-compatible server. Nothing here imports torch."""

import contextlib
import itertools
import logging
import queue
from collections.abc import Generator, Iterator
from concurrent.futures import Future

import anyio
from anyio.from_thread import start_blocking_portal

from .._base.errors import RunError
from .._settings.regenerate import CONCURRENCY, RegenerateConfig
from .client import Client, Refused, Unanswered, kind_of
from .protocol import neutral_fields, prompt_fields, request_fields
from .rewrite import Rewrite

_log = logging.getLogger(__name__)

# A prompt that any server takes. If it fails too, the fault is not a row's.
_GREETING = {"messages": [{"role": "user", "content": "Say hello."}]}


class ServedEngine:
    """Sends requests from an event loop in its own thread, so the caller may have a loop too."""

    def __init__(self, config: RegenerateConfig, stack: contextlib.ExitStack) -> None:
        """Connect to the server, until `stack` closes."""
        self._config, self._concurrency = config, config.concurrency or CONCURRENCY
        self._client, self._fields = Client(config), request_fields(config)
        self._portal = stack.enter_context(start_blocking_portal())
        stack.enter_context(self._portal.wrap_async_context_manager(self._client.http))
        self._one_check, self._checks = self._portal.call(anyio.Lock), 0
        self._portal.call(self._agree_on_fields)

    def answer(self, rows: Iterator[Rewrite]) -> Generator[Rewrite, None, None]:
        """Yield rows as they end, and start the next one each time."""
        running: set[Future[Rewrite]] = set()
        ended: queue.SimpleQueue[Future[Rewrite]] = queue.SimpleQueue()
        try:
            while True:
                for row in itertools.islice(rows, self._concurrency - len(running)):
                    running.add(future := self._portal.start_task_soon(self._rewrite, row))
                    future.add_done_callback(ended.put)
                if not running:
                    return
                running.remove(future := ended.get())
                yield future.result()
        finally:
            for future in running:
                future.cancel()

    async def _agree_on_fields(self) -> None:
        """Find out which fields to send: strict servers refuse those that others need."""
        neutral = neutral_fields(self._config)
        greeting = self._fields | _GREETING | ({"seed": 0} if self._config.temperature else {})
        try:
            try:
                await self._client.ask(neutral | greeting)
                self._fields = neutral | self._fields
            except Refused as error:
                await self._client.ask(greeting)
                _log.warning(
                    "The server's own defaults for %s apply, as it refuses those fields (%s).",
                    ", ".join(sorted(neutral.keys() - self._fields.keys())),
                    error,
                )
        except (Refused, Unanswered) as error:
            raise self._unusable(error) from None

    async def _rewrite(self, row: Rewrite) -> Rewrite:
        while not row.is_done:
            request = self._fields | prompt_fields(row.conversation, self._config.thinking)
            if self._config.temperature:
                request["seed"] = row.seed(self._config.seed)
            try:
                reply = await self._client.ask(request)
            except Refused as error:
                await self._check_server()
                row.refuse(kind_of(error))
            except Unanswered as error:
                if not error.was_reached:
                    raise self._unusable(error) from None
                await self._check_server()
                row.fail(kind_of(error))
            else:
                if reply.is_filtered:
                    row.refuse("the server's content filter stopped the answer")
                else:
                    row.answer(reply.message, reply.tokens, reply.is_cut)
        return row

    async def _check_server(self) -> None:
        """Stop if the fault is not a row's. Rows that fail together share one check."""
        checks = self._checks
        async with self._one_check:
            if checks == self._checks:
                try:
                    await self._client.ask(self._fields | _GREETING | {"max_tokens": 1})
                except (Refused, Unanswered) as error:
                    raise self._unusable(error) from None
                self._checks += 1

    def _unusable(self, error: Exception) -> RunError:
        if isinstance(error, Refused):
            remedy = "check --model, --max-new-tokens, --temperature, --top-k and --thinking"
            return RunError(f"{self._client.url} refuses every request: {error}. Remedy: {remedy}")
        remedy = "check the server and --server, lower --concurrency, or raise --timeout"
        return RunError(f"{self._client.url} gives no answers: {error}. Remedy: {remedy}")
