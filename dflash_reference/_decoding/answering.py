"""Chooses how to batch a target's answers, and writes greedy ones for a list of prompts."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from .._base.devices import has_triton
from .._target.model import HiddenStates, Target
from .batcher import Batcher, Request
from .continuous_batcher import ContinuousBatcher
from .padded_batcher import PaddedBatcher
from .paged_runner import PagedRunner
from .sampler import Sampler


def open_batcher(
    target: Target,
    sampler: Sampler,
    max_rows: int | None = None,
    taps: Sequence[int] = (),
    graphs: bool = True,
) -> Batcher:
    """Batch continuously where the target allows it. Only then do requests get states of `taps`."""
    # On the CPU, only targets with plain attention in every layer can pack.
    if not (target.is_plain and target.layers and target.info.can_pack(torch.device("cpu"))):
        return PaddedBatcher(target, sampler, max_rows)
    use_kernel = has_triton(target.device)
    # Routing tokens to experts may read the device, which a graph cannot do.
    use_graphs = use_kernel and graphs and not target.has_experts
    runner = PagedRunner(target, taps, use_kernel, use_graphs=use_graphs)
    return ContinuousBatcher(target, sampler, max_rows, runner, keeps_states=bool(taps))


class AnswerWithStates(NamedTuple):
    prompt: list[int]
    ids: list[int]  # with a stop token at the end, unless it is cut
    is_cut: bool
    # A row for each token of prompt and answer. Training never reads the last, so it may be wrong.
    states: HiddenStates | None


def write_answers(
    target: Target,
    prompts: list[list[int]],
    limits: Sequence[int],
    taps: Sequence[int] = (),
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> list[AnswerWithStates]:
    """Answer greedily, each prompt up to its limit of tokens, and free the KV cache afterwards."""
    requests = [Request(*each) for each in zip(prompts, limits, strict=True)]
    # For so few passes, capturing them would take about as long as it saves.
    batcher, done = open_batcher(target, Sampler(), taps=taps, graphs=False), 0
    batcher.waiting += requests
    while not batcher.is_idle:
        on_progress(done, len(requests))
        for request in batcher.step():
            if request.has_failed:
                raise torch.OutOfMemoryError(f"out of memory at {len(request.ids)} tokens")
            done += 1
    on_progress(done, len(requests))
    batcher.release()
    return [_as_answer(request, target.info.config.hidden_size) for request in requests]


def _as_answer(request: Request, width: int) -> AnswerWithStates:
    states = None
    if request.states is not None:
        rows = request.states[: len(request.ids)]
        states = HiddenStates([rows[:, :-width]], [rows[:, -width:]])
    return AnswerWithStates(request.prompt, request.answer, request.stop is None, states)
