"""Requests to one server: timeouts, retries, and whom an error concerns."""

import email.utils
import json
import logging
import os
import random
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

import anyio
import httpx2

from .._base.errors import InputError, RunError, one_line
from .._settings.regenerate import RETRIES, TIMEOUT, RegenerateConfig
from .protocol import Reply, parse_reply

_log = logging.getLogger(__name__)

# Not OPENAI_API_KEY, which would hand a key for one service to any other.
KEY_VARIABLE = "DFLASH_API_KEY"
_FIRST_PAUSE, _LONGEST_PAUSE, _LONGEST_RETRY_AFTER = 1.0, 60.0, 3600.0
_REFUSALS, _TRANSIENT = (400, 413, 422), (408, 409, 425, 429)
_BAD_REPLY = "a bad reply"
_LOOPBACK = re.compile(r"localhost|::1|0\.0\.0\.0|127(\.[0-9]+){3}")
_T = TypeVar("_T")


class Refused(Exception):
    """A request that the server will never accept."""


class Unanswered(Exception):
    """A request that failed for a transient cause, and may be retried."""

    def __init__(self, reason: str, retry_after: float = 0.0, was_reached: bool = True) -> None:
        super().__init__(reason)
        self.retry_after, self.was_reached = retry_after, was_reached


class Connection:
    """Sends requests to a server. Errors that concern every request are a `RunError`."""

    # A subclass names its endpoint, and what messages tell the user to change.
    path: str
    address_flag: str
    timeout_flag: str
    not_found_remedy: str

    def __init__(self, address: str, timeout: float | None, retries: int) -> None:
        self.url = _endpoint(address, self.path, self.address_flag)
        self._timeout, self._retries = timeout, retries
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not re.fullmatch(r"[!-~]*", self._key):
            raise InputError(f"{KEY_VARIABLE} holds a space or a character that is not ASCII")
        try:
            self.http = httpx2.AsyncClient(
                headers={"Authorization": f"Bearer {self._key}"} if self._key else None,
                timeout=None,  # its timeouts start anew with each byte
                limits=httpx2.Limits(max_connections=None, max_keepalive_connections=None),
                # A proxy would take this machine's address for its own.
                trust_env=self.url.scheme == "https" or not _LOOPBACK.fullmatch(self.url.host),
            )
        except (ImportError, OSError, ValueError, httpx2.InvalidURL) as error:
            # The others quote the proxy's address, which may hold a secret.
            cause = one_line(error) if isinstance(error, ImportError | OSError) else "a bad address"
            raise InputError(f"cannot use *_PROXY or SSL_CERT_FILE as they are: {cause}") from None
        self._reported: set[str] = set()

    async def with_retries(self, attempt: Callable[[], Awaitable[_T]]) -> _T:
        pause = _FIRST_PAUSE
        for _ in range(self._retries):
            try:
                return await attempt()
            except Unanswered as error:
                if (kind := kind_of(error)) not in self._reported:
                    self._reported.add(kind)
                    _log.warning("Trying again, as after any error like this: %s.", error)
                # Jitter, so that requests which failed together do not return together.
                await anyio.sleep(error.retry_after + pause * random.uniform(0.5, 1))
                pause = min(2 * pause, _LONGEST_PAUSE)
        return await attempt()

    async def send(self, url: httpx2.URL, body: Mapping[str, Any] | None = None) -> httpx2.Response:
        """POST `body`, or GET if there is none, and return a successful response."""
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
        headers = {"Content-Type": "application/json"}
        try:
            with anyio.fail_after(self._timeout):
                response = await self.http.request(method, url, content=content, headers=headers)
        except TimeoutError:
            raise Unanswered(f"no reply within {self.timeout_flag} {self._timeout:g}") from None
        except httpx2.RequestError as error:
            was_reached = not isinstance(error, httpx2.ConnectError)
            what = "the connection broke" if was_reached else "cannot connect"
            cause = self._quoted(str(error) or type(error).__name__)
            raise Unanswered(f"{what}: {cause}", was_reached=was_reached) from None
        if not response.is_success:
            raise self._error_for(response)
        return response

    def _error_for(self, response: httpx2.Response) -> Exception:
        status = response.status_code
        reason = f"HTTP {status}: {self._quoted(_message_in(response))}"
        if status in _REFUSALS:
            return Refused(reason)
        if status not in _TRANSIENT and not response.is_server_error:
            remedies = dict.fromkeys([401, 403], f"put the server's API key in {KEY_VARIABLE}")
            remedies[404] = self.not_found_remedy
            remedy = remedies.get(status, f"check {self.address_flag}")
        elif (wait := _retry_after(response)) > _LONGEST_RETRY_AFTER:
            remedy = f"run again in {wait / 3600:,.1f} hours, as the server asks"
        else:
            return Unanswered(reason, wait)
        return RunError(f"{self.url} answers {reason}. Remedy: {remedy}")

    def _quoted(self, text: str) -> str:
        """Make a server's text safe to print: it may repeat the key, or hold terminal codes."""
        text = text.replace(self._key, "***") if self._key else text
        printable = "".join(each if each.isprintable() else " " for each in text[:1000])
        return one_line(Exception(printable)).rstrip(".")


class Client(Connection):
    """Sends chat completion requests."""

    path, address_flag, timeout_flag = "/chat/completions", "--server", "--timeout"
    not_found_remedy = f"check --model, and --server, which may be the whole address up to {path}"

    def __init__(self, config: RegenerateConfig) -> None:
        retries = RETRIES if config.retries is None else config.retries
        super().__init__(config.server or "", config.timeout or TIMEOUT, retries)
        self._gives_reasons: bool | None = None

    async def ask(self, request: Mapping[str, Any]) -> Reply:
        url = self.url if "messages" in request else self.url.join("../completions")

        async def attempt() -> Reply:
            return self._reply_in(await self.send(url, request), request.get("max_tokens"))

        return await self.with_retries(attempt)

    def _reply_in(self, response: httpx2.Response, max_tokens: int | None) -> Reply:
        """Parse a reply. The first shows whether a missing `finish_reason` is usual, or a fault."""
        try:
            reply = parse_reply(response.content, max_tokens)
        except ValueError as error:
            raise Unanswered(f"{_BAD_REPLY}: {self._quoted(str(error))}") from None
        if self._gives_reasons is None:
            self._gives_reasons = reply.has_reason
            if not reply.has_reason:
                _log.warning(
                    "The server gives no finish_reason, so an answer is taken as whole unless the "
                    "server counts --max-new-tokens in it."
                )
        if self._gives_reasons and not reply.has_reason:
            raise Unanswered("the reply has no finish_reason")
        return reply


def kind_of(error: Exception) -> str:
    """Return the message without its lengths and ids, so that rows can be counted by it."""
    what, colon, detail = str(error).partition(": ")
    if what == _BAD_REPLY:  # it may quote an answer, and no two are alike
        return what
    return what + colon + re.sub(r"\b\w*\d[\w-]*", "N", detail)


def _endpoint(server: str, path: str, flag: str) -> httpx2.URL:
    """Return the URL of `path`. Errors leave out the address, which may hold a secret."""
    try:
        url = httpx2.URL(server.strip())
    except httpx2.InvalidURL:
        url = httpx2.URL()
    if url.scheme not in ("http", "https") or not url.host or not 0 <= (url.port or 0) < 2**16:
        raise InputError(f"{flag} must be an address such as http://HOST:PORT/v1")
    if url.userinfo or url.query:
        raise InputError(f"{flag} takes no password or query: put the key in {KEY_VARIABLE}")
    base = url.path.rstrip("/") or "/v1"
    return url.copy_with(path=base.removesuffix(path) + path)


def _message_in(response: httpx2.Response) -> str:
    try:
        found = response.json()
    except (ValueError, RecursionError):
        text = response.text.strip()
        return text if text and not text.startswith("<") else response.reason_phrase
    for key in ("error", "detail", "message"):
        found = found.get(key, found) if isinstance(found, dict) else found
    return str(found)


def _retry_after(response: httpx2.Response) -> float:
    """Return the seconds to wait. The header holds either those or a date."""
    value = response.headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
        return float(value)
    try:
        return max(email.utils.parsedate_to_datetime(value).timestamp() - time.time(), 0.0)
    except ValueError:
        return 0.0
