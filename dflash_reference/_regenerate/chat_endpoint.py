"""Answers from `chat/completions`, where the server builds the prompt and parses the answer."""

import re
from typing import Any

from .._data.rows import Conversation
from .client import Client, Refused
from .protocol import Reply, prompt_fields

_NO_ROOM = re.compile("context length|completion tokens")
_NO_TOOL_PARSER = "--enable-auto-tool-choice"
# vLLM then keeps the tools in the prompt, and leaves calls in the text. SGLang would drop them.
_CALLS_AS_TEXT = {"tool_choice": "none", "skip_special_tokens": False}
_CONTINUED = (
    "the server continues the answer before in place of starting a new one (start llama-server "
    "with --no-prefill-assistant)"
)


class ChatEndpoint:
    """Adapts requests to what the server's refusals and replies show of it."""

    def __init__(self, client: Client, thinking: bool | None) -> None:
        self._client, self._thinking = client, thinking
        self._with_tools: dict[str, Any] = {}
        self._is_sglang = False

    async def ask(self, conversation: Conversation, fields: dict[str, Any]) -> Reply:
        request = fields | prompt_fields(conversation, self._thinking)
        last = request["messages"][-1] if request["messages"] else {}
        earlier = last["content"].strip() if last.get("role") == "assistant" else None
        if earlier is not None and self._is_sglang:  # which would make that answer a user's turn
            request["messages"].append({"role": "assistant", "content": ""})
            request["continue_final_message"] = True
        reply = await self._ask(request)
        self._is_sglang = reply.server == "SGLang"
        # Those two never echo, so there it is the target that repeats itself.
        may_echo = reply.server not in ("vLLM", "SGLang")
        if may_echo and earlier and _starts_with(reply.message["content"], earlier):
            raise Refused(_CONTINUED)
        return reply

    async def _ask(self, request: dict[str, Any]) -> Reply:
        if "tools" in request:
            request = request | self._with_tools
        try:
            return await self._client.ask(request)
        except Refused as error:
            if (
                _NO_TOOL_PARSER in str(error)
                and "tools" in request
                and "tool_choice" not in request
            ):
                self._with_tools = _CALLS_AS_TEXT
            elif _NO_ROOM.search(str(error)) and "max_tokens" in request:
                # Less room is left than that, and a request without a limit gets all of it.
                request = {name: request[name] for name in request if name != "max_tokens"}
            else:
                raise
        return await self._ask(request)


def _starts_with(answer: str, earlier: str) -> bool:
    """An echo may come with or without the earlier answer's reasoning."""
    answer, earlier = (text.rpartition("</think>")[2].strip() for text in (answer, earlier))
    return bool(earlier) and answer.startswith(earlier)
