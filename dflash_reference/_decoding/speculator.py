"""Speculative decoding: draft a block, verify it, and roll back what was rejected."""

import dataclasses
import logging
from collections.abc import Iterable, Iterator, Sequence

import torch
import torch.nn.functional as F

from .._base.devices import has_triton, make_current, on_device
from .._data.rows import Conversation
from .._drafters.backbone import Drafter, Drafts
from .._formats.loading import choose_target, load_drafter
from .._settings.decoding import SpeculationSettings
from .._target.info import TargetInfo
from .._target.model import Target
from .._target.placement import place_for_decoding
from .candidates import load_rival, with_block_size
from .draft_runner import DraftRunner
from .generation import decode_prompt, through_stop
from .sampler import Sampler
from .static_layers import can_replay
from .target_runner import DynamicRunner, StaticRunner, TargetRunner

_log = logging.getLogger(__name__)


class Speculator:
    """Decodes one prompt at a time, with the drafter or without."""

    def __init__(
        self, target: Target, drafter: Drafter, sampler: Sampler | None = None, graphs: bool = True
    ) -> None:
        self.target, self.block_size = target, drafter.config.draft_count + 1  # as verified
        self.sampler, self._drafter = sampler or Sampler(), drafter
        self._frozen, self._stop_tokens = target.embed_and_head, target.stop_tokens
        use_graphs = graphs and has_triton(target.device)
        self._draft_runner = DraftRunner(drafter, self._frozen.embedding, use_graphs)
        self._target_runner = _runner_for(target, drafter, use_graphs)

    @property
    def replays_target(self) -> bool:
        """Whether the target's passes run in CUDA graphs."""
        return isinstance(self._target_runner, StaticRunner)

    def speculate(self, prompt: list[int], max_new_tokens: int) -> Iterator[list[int]]:
        """Yield the token that the prefill gives, and then the tokens of each verification pass."""
        with on_device(self.target.device):
            logits, taps = self._target_runner.start(prompt, with_taps=True)
            self._draft_runner.start(taps)
            tokens, remaining = [int(self.sampler.sample(logits))], max_new_tokens
        while True:
            yield (tokens := through_stop(tokens, self._stop_tokens))
            remaining -= len(tokens)
            if tokens[-1] in self._stop_tokens or not remaining:
                return
            with on_device(self.target.device):  # any thread may ask for the next tokens
                tokens = self._draft_and_verify(tokens[-1], max_drafts=remaining - 1)

    def _draft_and_verify(self, anchor: int, max_drafts: int) -> list[int]:
        drafts = self._propose(anchor).first(max_drafts)
        logits, taps = self._target_runner.verify(F.pad(drafts.tokens, (1, 0), value=anchor))
        acceptance = self.sampler.verify(logits, drafts)
        self._draft_runner.offer(taps)  # work for the device while the host reads the acceptance
        tokens = acceptance.tokens()
        self._target_runner.keep(len(tokens))
        self._draft_runner.keep(len(tokens))
        return tokens

    def _propose(self, anchor: int) -> Drafts:
        sampler = self.sampler
        if not sampler.temperature:
            return self._draft_runner.propose(anchor, self._frozen)
        if not self._drafter.truncates_drafts:
            sampler = dataclasses.replace(sampler, top_p=None, top_k=None)
        return self._draft_runner.propose(anchor, self._frozen, sampler.sample_drafts)

    def decode_plainly(self, prompt: list[int], max_new_tokens: int) -> list[int]:
        """Decode without the drafter, on the same runner, so that a speed-up is the drafter's."""
        return decode_prompt(
            self._target_runner, self.sampler.sample, prompt, max_new_tokens, self._stop_tokens
        )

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


def _runner_for(target: Target, drafter: Drafter, use_graphs: bool) -> TargetRunner:
    taps = drafter.config.target_layer_ids
    if use_graphs:
        if can_replay(target):
            return StaticRunner(target, taps, drafter.config.draft_count + 1)
        _log.warning(
            "This kind of target decodes without CUDA graphs here, so it is slow with and without "
            "the drafter. Acceptance is unaffected; for speed, serve it with vLLM or SGLang."
        )
    return DynamicRunner(target, taps)


def load_speculators(
    settings: SpeculationSettings, conversations: Iterable[Conversation], rivals: Sequence[str] = ()
) -> tuple[list[Speculator], list[list[int]]]:
    """Load the drafters and their one target, whose weights come last. Tokenize the prompts."""
    drafter, recorded, thinking = load_drafter(settings.drafter)
    name = choose_target(settings.target, recorded, settings.drafter)
    if settings.thinking is not None:
        thinking = settings.thinking
    info = TargetInfo(name, settings.trust_remote_code, thinking)
    info.check_fits(drafter.config)
    drafters = [drafter, *(load_rival(each, info) for each in rivals)]
    drafters = [with_block_size(each, settings.block_size) for each in drafters]
    prompts = [info.prompt_ids(each, settings.max_new_tokens) for each in conversations]
    placement = place_for_decoding(
        info, settings, sum(weight.nbytes for each in drafters for weight in each.parameters())
    )
    make_current(device := placement.device)
    target = Target.load(info, placement)
    dtype, graphs = placement.dtype, settings.cuda_graphs
    speculators = [
        Speculator(target, each.to(device, dtype), _sampler(settings, device), graphs)
        for each in drafters
    ]
    if not speculators[0].replays_target:  # the graphs bring kernels of their own
        info.check_kernels(placement.devices, allow_slow=True)
    return speculators, prompts


def _sampler(settings: SpeculationSettings, device: torch.device) -> Sampler:
    generator = torch.Generator(device)
    if settings.seed is None:
        generator.seed()
    else:
        generator.manual_seed(settings.seed % 2**64)
    return Sampler(settings.temperature, settings.top_p, settings.top_k, generator)
