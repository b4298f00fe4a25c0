"""Answers from an OpenAI-compatible server. Only loading the target's tokenizer imports torch."""

import contextlib
import itertools
import logging
import os
import queue
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future

import anyio
from anyio.from_thread import start_blocking_portal

from .._base.errors import InputError, RunError
from .._data.messages import Message
from .._data.rows import Conversation
from .._settings.regenerate import CONCURRENCY, RegenerateConfig
from .chat_endpoint import ChatEndpoint
from .client import Client, Refused, Unanswered, kind_of
from .protocol import Reply, neutral_fields, request_fields
from .rewrite import Rewrite

_log = logging.getLogger(__name__)

# A prompt that any server takes. If it fails too, the fault is not a row's.
_GREETING = Conversation.of_prompt("Say hello.")
_ENDS_IN_STOP = "the server's reply ends in an end-of-turn token, which is not stored"


class ServedEngine:
    """Sends requests from an event loop in its own thread, so the caller may have a loop too."""

    def __init__(self, config: RegenerateConfig, stack: contextlib.ExitStack) -> None:
        """Connect to the server, until `stack` closes."""
        self._config, self._concurrency = config, config.concurrency or CONCURRENCY
        self._client, self._fields = Client(config), request_fields(config)
        self._portal = stack.enter_context(start_blocking_portal())
        stack.enter_context(self._portal.wrap_async_context_manager(self._client.http))
        self._one_check, self._checks = self._portal.call(anyio.Lock), 0
        self._chat = ChatEndpoint(self._client, config.thinking)
        self._portal.call(self._agree_on_fields)
        self._ask, self._stops = self._chat.ask, set[str]()
        self._with_ids: Callable[[Conversation, Reply], Message] | None = None
        try:
            self._use_token_ids()
        except (InputError, RunError, Refused, Unanswered) as error:
            _log.warning(
                "The server builds the prompts, which may differ from training's, most of all with "
                "tools. To be sent as token ids, they need the tokenizer of --target and the "
                "server's /completions (%s).",
                str(error).partition(". Remedy")[0],
            )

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
        fields = self._fields | ({"seed": 0} if self._config.temperature else {})
        try:
            try:
                await self._chat.ask(_GREETING, neutral | fields)
                self._fields = neutral | self._fields
            except Refused as error:
                await self._chat.ask(_GREETING, fields)
                _log.warning(
                    "The server's own defaults for %s apply, as it refuses those fields (%s).",
                    ", ".join(sorted(neutral.keys() - self._fields.keys())),
                    error,
                )
        except (Refused, Unanswered) as error:
            raise self._unusable(error) from None

    def _use_token_ids(self) -> None:
        config, name = self._config, os.path.expanduser(self._config.target)
        if "/" not in name and not os.path.isdir(name):  # only the server's name for it
            raise InputError(f"{name} is neither a folder nor a name on the hub")
        from .._target.info import TargetInfo
        from .token_endpoint import TokenEndpoint

        target = TargetInfo(name, config.trust_remote_code, config.thinking)
        endpoint = TokenEndpoint(self._client, target)
        self._stops = endpoint.stops
        self._portal.call(endpoint.check, self._fields)
        self._ask, self._with_ids = endpoint.ask, endpoint.with_ids

    async def _rewrite(self, row: Rewrite) -> Rewrite:
        while not row.is_done:
            seed = {"seed": row.seed(self._config.seed)} if self._config.temperature else {}
            try:
                reply = await self._ask(row.conversation, self._fields | seed)
            except InputError as error:
                row.refuse(str(error).removeprefix(f"{row.conversation.source}: "))
            except Refused as error:
                await self._check_server()
                row.refuse(kind_of(error))
            except Unanswered as error:
                if not error.was_reached:
                    raise self._unusable(error) from None
                await self._check_server()
                row.fail(kind_of(error))
            else:
                self._take(reply, row)
        return row

    def _take(self, reply: Reply, row: Rewrite) -> None:
        if reply.is_filtered:
            row.refuse("the server's content filter stopped the answer")
            return
        message, is_cut, text = reply.message, reply.is_cut, reply.message["content"].rstrip()
        if stop := next(filter(text.endswith, self._stops), None):  # the template writes its own
            message, is_cut = {**message, "content": text.removesuffix(stop)}, False
            if _ENDS_IN_STOP not in row.changes:
                row.changes.append(_ENDS_IN_STOP)
        if self._with_ids:
            message = self._with_ids(
                row.conversation, reply._replace(message=message, is_cut=is_cut)
            )
        row.answer(message, reply.tokens, is_cut)

    async def _check_server(self) -> None:
        """Stop if the fault is not a row's. Rows that fail together share one check."""
        checks = self._checks
        async with self._one_check:
            if checks == self._checks:
                try:
                    await self._chat.ask(_GREETING, self._fields | {"max_tokens": 1})
                except (Refused, Unanswered) as error:
                    raise self._unusable(error) from None
                self._checks += 1

    def _unusable(self, error: Exception) -> RunError:
        if isinstance(error, Refused):
            remedy = "check --model, --max-new-tokens, --temperature, --top-k and --thinking"
            return RunError(f"{self._client.url} refuses every request: {error}. Remedy: {remedy}")
        remedy = "check the server and --server, lower --concurrency, or raise --timeout"
        return RunError(f"{self._client.url} gives no answers: {error}. Remedy: {remedy}")
