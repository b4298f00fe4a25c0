"""Hidden states and answers from a vLLM server that runs the target."""

import contextlib
import hashlib
import json
import logging
import os
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._base.errors import InputError, RunError
from .._regenerate.client import Refused, Unanswered
from .._target.model import HiddenStates
from .extracted import BadStates, ExtractedSource, StatesReader
from .plan import Plan
from .sources import HiddenStateSource, with_memory
from .state_cache import with_disk_cache
from .validation import Reference, answer_limit
from .vllm_client import Extraction, VllmClient, result_of, written

_log = logging.getLogger(__name__)

_T = TypeVar("_T")
_TRIES = 3  # for a file that is torn, another prompt's, or not finite
_PROBES, _PROBE_TOKENS = 8, 64
_NEAR_TOP = 5  # a quantized or batched pass may order the likeliest tokens differently
# The server takes what a request leaves out from the model's generation_config.
_NO_PENALTIES = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
_GREEDY = {"temperature": 0.0, "max_tokens": 1, **_NO_PENALTIES}


class ServedStates:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._reader = plan, StatesReader(plan)
        self.embed_and_head = self._reader.outer.embed_and_head
        self.fingerprint = self._reader.outer.fingerprint()
        # The same in every start of the run, so that one can delete the files of the last.
        place = os.fsencode(f"{os.path.realpath(plan.config.out)} {plan.launch.rank}")
        self._owner = f"dflash-{hashlib.sha256(place).hexdigest()[:16]}"
        self._is_checked = False

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        config = self._plan.config
        address, timeout = str(config.hidden_states), config.stall_seconds or None
        self._client = VllmClient(address, timeout, self._owner)
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(self._client.opened())
                if not self._is_checked:
                    self._check_server()
                    self._is_checked = True
            except (BadStates, Refused, Unanswered) as error:
                raise InputError(
                    f"cannot get hidden states from {self._client.url}: {error}. Start the server "
                    f"with: {serve_command(self._plan.target.name, self._reader.layer_ids)}"
                ) from None
            yield

    def sources(self) -> Sequence[HiddenStateSource]:
        source = ExtractedSource(self._plan, self._fetch)
        sources = with_memory(self._plan, [source] * len(self._plan.target_devices))
        known = self.fingerprint, self._client.model.origin
        return with_disk_cache(self._plan, sources, lambda: known, spot_check=True)

    def answers(self, prompts: list[list[int]]) -> list[Reference]:
        """Have the server answer greedily, and then extract the states of the whole texts."""
        limits = [{"max_tokens": answer_limit(self._plan, prompt)} for prompt in prompts]
        with self._explained():
            answers = self._extract(prompts, lambda reply, _: reply.tokens, limits)
            # The last token is no anchor's context.
            texts = [prompt + tokens[:-1] for prompt, tokens in zip(prompts, answers, strict=True)]
            taps = self._extract(texts, lambda _, states: self._reader.taps(states))
        return list(map(Reference, prompts, answers, taps))

    def _fetch(self, indices: list[int]) -> list[HiddenStates]:
        texts = [self._plan.samples[index].ids.tolist() for index in indices]
        with self._explained():
            return self._extract(texts, lambda _, states: self._reader.for_training(states))

    def _extract(
        self,
        prompts: list[list[int]],
        keep: Callable[[Extraction, Tensor], _T],
        fields: Sequence[dict[str, Any]] = (),
    ) -> list[_T]:
        """Send all prompts at once, so that the server batches them, and read their files."""

        def submit(place: int) -> Future[Extraction]:
            return self._client.submit(prompts[place], _GREEDY | (fields[place] if fields else {}))

        def read(place: int, request: Future[Extraction], tries: int = _TRIES) -> _T:
            reply: Extraction = result_of(request)
            try:
                with written(reply.file):
                    return keep(reply, self._reader.load(reply.file, prompts[place]))
            except BadStates as error:
                if tries == 1:
                    raise
                if self._is_checked:
                    _log.warning("Asking the server again: %s.", error)
            return read(place, submit(place), tries - 1)

        requests = list(map(submit, range(len(prompts))))
        return [read(place, request) for place, request in enumerate(requests)]

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (BadStates, Refused, Unanswered) as error:
            raise RunError(
                f"{self._client.url} gives no hidden states: {error}. Remedy: check the server's "
                "log, and start it again"
            ) from None

    def _check_server(self) -> None:
        """Check as much as can be known of the served model and of its extracted layers."""
        plan, model, layer_ids = self._plan, self._client.model, self._reader.layer_ids
        if model.max_length and model.max_length <= plan.longest_sample:
            raise InputError(
                f"the server takes prompts of {model.max_length - 1} tokens, and a sample has "
                f"{plan.longest_sample}: raise its --max-model-len, or lower --max-length"
            )
        if plan.target.name not in (model.name, model.origin):
            _log.warning("The server runs %r, which is taken for the target.", model.origin)
        ids = plan.samples[plan.samples.lengths.index(plan.longest_sample)].ids[:_PROBE_TOKENS]
        probes = [ids[: max(len(ids) * (1 + n) // _PROBES, 1)].tolist() for n in range(_PROBES)]
        found = self._extract(probes, lambda reply, states: (reply, states[-1:].clone()))
        replies, states = zip(*found, strict=True)

        # Neither replies nor files name their layers. The folder of `serve_command` does.
        named = re.fullmatch(r"layers((?:-\d+)+)", replies[0].file.parent.name)
        if named and (theirs := list(map(int, named[1].split("-")[1:]))) != layer_ids:
            raise BadStates(f"its folder's name says that it extracts layers {theirs}")
        if not self._reader.outer.final_norm:
            _log.warning("The target's final norm is not known, so the served model is unchecked.")
        elif not self._head_agrees(torch.cat(states), replies):
            raise BadStates(
                "the target's norm and head do not turn its last states into its tokens, so it "
                "runs another model, or leaves out the last layer"
            )
        if not named:
            _log.warning(
                "vLLM does not tell which layers it extracts. Check that the server's "
                "eagle_aux_hidden_state_layer_ids are %s: the taps plus one, and the last.",
                layer_ids,
            )

    def _head_agrees(self, states: Tensor, replies: Sequence[Extraction]) -> bool:
        """Whether most of the server's tokens are among the likeliest by our norm and head."""
        logits = self.embed_and_head.logits(self._reader.final(states))
        chosen = torch.tensor([reply.tokens[:1] for reply in replies])
        return bool((logits.topk(_NEAR_TOP).indices == chosen).sum() > len(replies) // 2)


def serve_command(target: str, layer_ids: Sequence[int]) -> str:
    """Return the command that starts a server for these layers, as vLLM numbers them."""
    speculative = {
        "method": "extract_hidden_states",
        "num_speculative_tokens": 1,
        "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": layer_ids}},
    }
    folder = f"/tmp/hidden-states/layers-{'-'.join(map(str, layer_ids))}"
    transfer = {
        "kv_connector": "ExampleHiddenStatesConnector",
        "kv_role": "kv_producer",
        "kv_connector_extra_config": {"shared_storage_path": folder},
    }
    configs = ["--speculative-config", json.dumps(speculative)]
    configs += ["--kv-transfer-config", json.dumps(transfer)]
    return shlex.join(["vllm", "serve", target, *configs])
