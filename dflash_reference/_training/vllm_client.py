"""Requests to a vLLM server that extracts hidden states, and the life of the files that it writes.

The server replies with a file's path before it has written the file, and holds an exclusive
`flock` on that path plus `.lock` until it has. It deletes neither, even for a request that is
given up.
"""

import concurrent.futures
import contextlib
import fcntl
import functools
import json
import logging
import time
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

from anyio.from_thread import start_blocking_portal

from .._base.errors import one_line, writing
from .._base.heartbeat import wait_until
from .._regenerate.client import Connection, Refused, Unanswered
from .extracted import BadStates

_log = logging.getLogger(__name__)

_RETRIES = 12  # about five minutes, in which a server can start again
_CLOSING_SECONDS = 3.0  # for requests to end, and then for their files to be written
_POLL_SECONDS = 0.005


class Extraction(NamedTuple):
    tokens: list[int]  # that the server generated
    file: Path  # with the prompt's hidden states


class ServedModel(NamedTuple):
    name: str
    origin: str | None  # the folder or hub name that it was loaded from
    max_length: int | None


class VllmClient(Connection):
    """Any thread may send requests while it is `opened`. They run on one event loop."""

    path, address_flag, timeout_flag = "/completions", "--hidden-states", "--stall-seconds"
    not_found_remedy = "give --hidden-states the server's address up to /v1"

    def __init__(self, address: str, timeout: float | None, owner: str) -> None:
        """`owner` starts the ids of the requests, and so the names of their files."""
        super().__init__(address, timeout, _RETRIES)
        self._owner = owner
        self._running: set[Future[Extraction]] = set()
        self._folders: set[Path] = set()

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Find the served model, with no retry. On leaving, delete all of the owner's files."""
        with start_blocking_portal() as portal, portal.wrap_async_context_manager(self.http):
            self._portal = portal
            try:
                self.model = result_of(portal.start_task_soon(self._find_model))
                yield
            finally:
                running = concurrent.futures.wait(self._running.copy(), _CLOSING_SECONDS).not_done
                for future in running:
                    future.cancel()
                self._delete_leftovers()

    def submit(self, prompt: list[int], fields: Mapping[str, Any]) -> Future[Extraction]:
        attempt = functools.partial(self._extract, {**fields, "prompt": prompt})
        future = self._portal.start_task_soon(self.with_retries, attempt)
        self._running.add(future)
        future.add_done_callback(self._running.discard)
        return future

    async def _find_model(self) -> ServedModel:
        response = await self.send(self.url.join("models"))
        try:
            card = json.loads(response.content)["data"][0]  # LoRA adapters follow the model
            return ServedModel(card["id"], card.get("root"), card.get("max_model_len"))
        except (ValueError, LookupError, TypeError):
            raise Refused("it lists no model") from None

    async def _extract(self, request: dict[str, Any]) -> Extraction:
        names = {"model": self.model.name, "request_id": f"{self._owner}-{uuid.uuid4().hex}"}
        response = await self.send(self.url, request | names | {"return_token_ids": True})
        try:
            reply = json.loads(response.content)
            tokens = list(map(int, reply["choices"][0].get("token_ids") or ()))
            file = Path((reply.get("kv_transfer_params") or {}).get("hidden_states_path", ""))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Unanswered("the reply is no completion") from None
        if not file.match("cmpl-*.safetensors"):  # nothing else is ever read, or deleted
            raise Refused("its reply names no file of hidden states")
        self._folders.add(file.parent)
        if not tokens:
            raise Unanswered("the reply has no tokens")
        return Extraction(tokens, file)

    def _delete_leftovers(self) -> None:
        """Delete the files of abandoned requests, and those of a start that was killed."""
        deadline = time.monotonic() + _CLOSING_SECONDS
        for folder in self._folders:
            names = {path.name for path in folder.glob(f"cmpl-{self._owner}-*")}
            files = {folder / name.removesuffix(".lock") for name in names}
            try:
                while (late := list(filter(_is_awaited, files))) and time.monotonic() < deadline:
                    pass
                for file in files:
                    _delete(file)
            except OSError as error:
                _log.warning("Hidden states are left in %s: %s.", folder, one_line(error))
            else:
                if late:
                    _log.warning("The server may still write to %s. --resume tidies that.", folder)


def result_of(future: Future[Any]) -> Any:
    """Wait for a request, at a point where this thread can be stopped."""
    wait_until(lambda seconds: concurrent.futures.wait([future], seconds).done)
    return future.result()


@contextlib.contextmanager
def written(file: Path) -> Iterator[None]:
    """Wait until the server has written a file, and delete it after the block."""
    try:
        wait_until(lambda _: _is_written(file))
    except OSError as error:
        raise BadStates(
            f"cannot open {_lock_of(file)}: {error.strerror}, so this machine may not share the "
            "server's shared_storage_path, under the same name"
        ) from None
    try:
        yield
    finally:
        with writing(f"to {file.parent}, to delete the server's files"):
            _delete(file)


def _is_written(file: Path) -> bool:
    """Try the lock, and pause if it is held. A blocking `flock` could not be interrupted."""
    with _lock_of(file).open("rb") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(_POLL_SECONDS)
            return False
    return True


def _is_awaited(file: Path) -> bool:
    return _lock_of(file).exists() and not _is_written(file)


def _delete(file: Path) -> None:
    file.unlink(missing_ok=True)
    _lock_of(file).unlink(missing_ok=True)


def _lock_of(file: Path) -> Path:
    return file.with_name(f"{file.name}.lock")
