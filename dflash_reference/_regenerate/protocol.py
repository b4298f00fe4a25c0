"""OpenAI's completions and chat completions: what is sent, and what a reply means."""

import json
import math
from typing import Any, NamedTuple

from .._data.chat import THINKING_SWITCHES
from .._data.counts import BadRow
from .._data.files import is_text
from .._data.messages import Message
from .._data.rows import REASONING_KEYS, Columns, Conversation, parse_row
from .._settings.regenerate import RegenerateConfig

_SENT_KEYS = ("role", "content", "name", "tool_call_id", *REASONING_KEYS)
_STOPS = ("stop", "end_turn", "eos", "eos_token", "stop_sequence")
_TOOL_CALLS = ("tool_calls", "function_call")
_CUTS, _FILTERED = ("length", "max_tokens", "model_length"), "content_filter"
_SERVERS = {"stop_reason": "vLLM", "matched_stop": "SGLang"}  # keys that each adds to a choice


class Reply(NamedTuple):
    message: Message
    tokens: int | None
    is_cut: bool
    is_filtered: bool
    has_reason: bool  # whether it came with a finish_reason
    prompt_tokens: int | None
    server: str | None  # "vLLM" or "SGLang", if it shows
    ids: list[int] | None = None  # of the answer, if the server gave them
    prompt_ids: list[int] | None = None  # if the prompt was sent as ids


def request_fields(config: RegenerateConfig) -> dict[str, Any]:
    fields: dict[str, Any] = {"model": config.served_name, "max_tokens": config.max_new_tokens}
    fields |= {"temperature": config.temperature, "top_p": config.top_p}
    if config.top_k:
        fields["top_k"] = config.top_k
    return fields


def neutral_fields(config: RegenerateConfig) -> dict[str, Any]:
    """Return fields that override the defaults of the server and the model's generation_config."""
    filters = {"top_k": -1, "min_p": 0.0} if config.temperature else {}
    return {"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0, **filters}


def prompt_fields(conversation: Conversation, thinking: bool | None) -> dict[str, Any]:
    keys = [key for key in _SENT_KEYS if thinking is not False or key not in REASONING_KEYS]
    messages: list[Message] = []
    unanswered: list[str] = []
    for place, message in enumerate(conversation.messages):
        messages.append(sent := {key: message[key] for key in keys if key in message})
        if calls := message.get("tool_calls"):
            sent["tool_calls"] = [_call(call, place, number) for number, call in enumerate(calls)]
            unanswered += [call["id"] for call in sent["tool_calls"]]
        elif message["role"] == "tool" and unanswered:
            sent.setdefault("tool_call_id", unanswered.pop(0))
        elif message["role"] == "user":
            unanswered.clear()
    tools = list(map(_tool, conversation.tools or ()))
    fields: dict[str, Any] = {"messages": messages, **({"tools": tools} if tools else {})}
    if thinking is not None:
        fields["chat_template_kwargs"] = dict.fromkeys(THINKING_SWITCHES, thinking)
    return fields


def parse_reply(body: bytes, max_tokens: int | None) -> Reply:
    """Parse a completion. Raise ValueError if it is malformed, or may be half an answer."""
    try:
        document = json.loads(body)
        choice = document["choices"][0]
        message = _answer_in(choice.get("message") or {"content": choice["text"]})
        end, usage = str(choice.get("finish_reason") or "").lower(), document.get("usage") or {}
        counts = usage.get("completion_tokens"), usage.get("prompt_tokens")
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise ValueError(f"no chat completion in {body.decode(errors='replace')}") from None
    if end and end not in (*_STOPS, *_TOOL_CALLS, *_CUTS, _FILTERED):
        raise ValueError(f"its finish_reason is {end!r}")
    tokens, prompt_tokens = (count if type(count) is int else None for count in counts)
    is_cut = end in _CUTS if end else (tokens or 0) >= (max_tokens or math.inf)
    server = next((name for key, name in _SERVERS.items() if key in choice), None)
    ids = choice.get("token_ids")
    if not (isinstance(ids, list) and all(type(each) is int and 0 <= each < 2**31 for each in ids)):
        ids = None
    return Reply(message, tokens, is_cut, end == _FILTERED, bool(end), prompt_tokens, server, ids)


def _answer_in(raw: dict[str, Any]) -> Message:
    kept = {key: raw[key] for key in ("tool_calls", *REASONING_KEYS) if raw.get(key)}
    if "content" not in raw and not kept:
        raise BadRow("no content")
    answer = {"role": "assistant", "content": raw.get("content") or "", **kept}
    if not is_text(json.dumps(answer, ensure_ascii=False)):
        raise BadRow("not text")
    # Read as `train` will read it.
    row = {"messages": [{"role": "user", "content": ""}, answer]}
    return parse_row(row, "the reply", Columns(), need_answers=True).messages[-1]


def _call(call: dict[str, Any], place: int, number: int) -> dict[str, Any]:
    """Format a tool call, with the id that servers insist on and data often lacks."""
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    call_id = call.get("id") or f"c{place:05}{number:03}"  # Mistral's takes nine letters or digits
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _tool(tool: object) -> object:
    is_bare = isinstance(tool, dict) and "function" not in tool and "name" in tool
    return {"type": "function", "function": tool} if is_bare else tool
