"""Answers from `completions`, which is given the very token ids that training builds.

Through `chat/completions`, each server rewrites tools, reasoning and roles in its own way.
"""

import re
from typing import Any

from .._data.messages import Message
from .._data.rows import Conversation
from .._target.info import TargetInfo
from .client import Client, Refused
from .protocol import Reply

_CONTEXT = re.compile(r"context length (?:is|of) (\d+)")
_INPUT = re.compile(r"(\d+) tokens from the input")  # with those that SGLang reserves for drafts
# Vocabularies differ widely in how many tokens these take.
_SAMPLE = "Vocabulary 1234567890\n\t词汇表 словарь λεξιλόγιο शब्द 🙂 x+=y[0];"


class TokenEndpoint:
    """The answer is the text that the target wrote, with its special tokens, as in process."""

    def __init__(self, client: Client, target: TargetInfo) -> None:
        self._client, self._target = client, target
        self.stops = set(target.tokenizer.convert_ids_to_tokens(list(target.stop_tokens))) - {None}
        added = target.tokenizer.added_tokens_decoder.values()
        specials = {token.content for token in added if token.special}
        self._verbatim = {
            "return_token_ids": True,
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
            "preserved_tokens": sorted(specials - self.stops),  # the same, for llama-server
        }

    async def check(self, fields: dict[str, Any]) -> None:
        """Raise `Refused` unless the server takes token ids, and has the target's vocabulary."""
        request = fields | self._verbatim | {"max_tokens": 1}
        ids = self._target.tokenizer.encode(_SAMPLE, add_special_tokens=False)
        for prompt in (_SAMPLE, ids):
            counted = (await self._client.ask(request | {"prompt": prompt})).prompt_tokens
            if counted not in (len(ids), len(ids) + 1):  # text may get a BOS token
                raise Refused(f"it counts {counted} tokens where the target has {len(ids)}")

    async def ask(self, conversation: Conversation, fields: dict[str, Any]) -> Reply:
        """Raises InputError if the chat template fails."""
        ids = self._target.chat.prompt_ids(conversation.with_empty_answer())
        return (await self._complete(ids, fields))._replace(prompt_ids=ids)

    def with_ids(self, conversation: Conversation, reply: Reply) -> Message:
        """Return the answer with its token ids: the server's, or else those of its text."""
        chat, tokenizer, prompt = self._target.chat, self._target.tokenizer, reply.prompt_ids or []
        text, stop = reply.message["content"], None
        ids = reply.ids or chat.encoder.answers([tokenizer.decode(prompt[-8:])], [text])[0]
        if ids and tokenizer.convert_ids_to_tokens(ids[-1]) in self.stops:
            *ids, stop = ids
        elif not reply.is_cut and (token := chat.stop_after(text)):
            stop = tokenizer.convert_tokens_to_ids(token)
        return chat.as_answer(conversation, prompt, ids, stop)

    async def _complete(self, ids: list[int], fields: dict[str, Any]) -> Reply:
        request: dict[str, Any] = fields | self._verbatim | {"prompt": ids}
        try:
            return await self._client.ask(request)
        except Refused as error:
            context, counted = (each.search(str(error)) for each in (_CONTEXT, _INPUT))
            room = int(context[1]) - (int(counted[1]) if counted else len(ids)) if context else 0
            if not 0 < room < request["max_tokens"]:
                raise
        return await self._client.ask(request | {"max_tokens": room})
