"""Decoding with the drafter, and without."""

import logging
from collections.abc import Iterator

import torch.nn.functional as F

from .._devices import on_device
from .._errors import one_line
from .._model.drafter import Drafter
from .._target import Target
from .choosing import Chooser, Drafts, Greedy
from .drafting import Drafting
from .fixed_session import FixedSession
from .session import CachedSession, Session, decode

_log = logging.getLogger(__name__)


class Speculator:
    """It decodes one prompt at a time."""

    def __init__(
        self, target: Target, drafter: Drafter, chooser: Chooser | None = None, graphs: bool = True
    ) -> None:
        self.target, self.block_size = target, drafter.config.block_size
        self.chooser = chooser or Greedy()
        self._ends, self._stop_tokens = target.ends, target.stop_tokens
        replays = graphs and target.device.type == "cuda" and _has_triton()
        self._drafting = Drafting(drafter, self._ends.embedding, replays)
        self._session = _session_for(target, drafter, replays)

    def speculate(self, prompt: list[int], max_new_tokens: int) -> Iterator[list[int]]:
        """Yield the token that the prefill gives, and then the tokens of each verification pass."""
        with on_device(self.target.device):
            logits, taps = self._session.start(prompt, with_taps=True)
            self._drafting.start(taps)
            tokens, remaining = [self.chooser.choose(logits)], max_new_tokens
        while True:
            stops = [at for at, token in enumerate(tokens) if token in self._stop_tokens]
            yield tokens[: stops[0] + 1] if stops else tokens
            remaining -= len(tokens)
            if stops or not remaining:
                return
            with on_device(self.target.device):  # any thread may ask for the next tokens
                tokens = self._draft_and_verify(tokens[-1], most_drafts=remaining - 1)

    def _draft_and_verify(self, anchor: int, most_drafts: int) -> list[int]:
        drafts = self._propose(anchor).first(most_drafts)
        logits, taps = self._session.verify(F.pad(drafts.tokens, (1, 0), value=anchor))
        verdict = self.chooser.judge(logits, drafts)
        self._drafting.offer(taps)  # work for the device while the host reads the verdict
        tokens = verdict.tokens()
        self._session.keep(len(tokens))
        self._drafting.keep(len(tokens))
        return tokens

    def _propose(self, anchor: int) -> Drafts:
        return self.chooser.propose(self._drafting.draft(anchor), self._ends)

    def decode_plainly(self, prompt: list[int], max_new_tokens: int) -> list[int]:
        """As fast a target as `speculate` has, so that a speed-up is the drafter's alone."""
        return decode(self._session, self.chooser, prompt, max_new_tokens, self._stop_tokens)

    def stream_text(self, prompt: list[int], max_new_tokens: int) -> Iterator[str]:
        ids: list[int] = []
        text, sent = "", 0
        for tokens in self.speculate(prompt, max_new_tokens):
            ids += tokens
            text = self.target.info.tokenizer.decode(
                ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
            # A character may be split over tokens: hold its first bytes back.
            whole = text.rstrip("\N{REPLACEMENT CHARACTER}")
            if len(whole) > sent:
                yield whole[sent:]
                sent = len(whole)
        if len(text) > sent:
            yield text[sent:]


def _has_triton() -> bool:
    try:
        from triton.runtime import driver

        driver.active.get_current_target()  # which builds a module with the C compiler
    except Exception as error:
        _log.warning(
            "Decoding is several times slower, as Triton does not work here: %s. It needs its "
            "package and a C compiler.",
            one_line(error).rstrip("."),
        )
        return False
    return True


def _session_for(target: Target, drafter: Drafter, replays: bool) -> Session:
    taps = drafter.config.target_layer_ids
    if replays:
        if target.info.can_replay:
            return FixedSession(target, taps, drafter.config.block_size)
        _log.warning(
            "This kind of target decodes without CUDA graphs here, so it is slow with and without "
            "the drafter. Acceptance is unaffected; for speed, serve it with vLLM or SGLang."
        )
    return CachedSession(target, taps)
