"""The target's answers and hidden states, made once for all recipes, and acceptance on them."""

import hashlib
import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dflash_reference._data.sources import Source
from dflash_reference._data.token_store import Sample
from dflash_reference._decoding.answering import write_answers
from dflash_reference._drafters.backbone import Drafter, EmbedAndHead
from dflash_reference._drafters.masks import Blocks
from dflash_reference._report.console import ProgressDisplay
from dflash_reference._target.model import Target

ANSWER_TOKENS = 64  # as in `eval`


class Example(NamedTuple):
    prompt: list[int]
    answer: list[int]
    taps: Tensor
    final: Tensor

    @property
    def sample(self) -> Sample:
        ids = np.array(self.prompt + self.answer, np.int32)
        return Sample(ids, np.arange(len(ids)) >= len(self.prompt))


def read_prompts(target: Target, path: Path, count: int | None = None) -> list[list[int]]:
    conversations = itertools.islice(Source(path).read(need_answers=False), count)
    return [target.info.prompt_ids(each, ANSWER_TOKENS) for each in conversations]


def answer(
    target: Target, prompts: list[list[int]], taps: tuple[int, ...], cache: Path
) -> list[Example]:
    key = repr((target.info.name, prompts, taps, ANSWER_TOKENS))
    path = cache / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.pt"
    if not path.exists():
        with ProgressDisplay("answer") as display:
            limits = [ANSWER_TOKENS] * len(prompts)
            answers = write_answers(target, prompts, limits, taps, display.count)
        cache.mkdir(parents=True, exist_ok=True)
        rows = [(each.ids, *(torch.cat(list(part)) for part in each.states)) for each in answers]
        torch.save(rows, path.with_suffix(".partial"))
        path.with_suffix(".partial").replace(path)
    return [Example(prompt, *row) for prompt, row in zip(prompts, torch.load(path), strict=True)]


@torch.no_grad()
def acceptance_length(drafter: Drafter, frozen: EmbedAndHead, examples: list[Example]) -> float:
    """As `eval` counts it. Greedy output is the target's own, so only the drafter need run.

    All examples take a pass together, and only the blocks that decoding reaches meet the head.
    """
    size, filled = drafter.config.block_size, []
    for example in examples:
        tokens = torch.tensor(example.answer)
        anchors = len(example.prompt) + torch.arange(len(tokens))
        blocks = Blocks(anchors, torch.zeros_like(anchors), tokens)
        hidden = drafter(drafter.document_context(example.taps), blocks, frozen.embedding)
        filled.append(hidden.view(len(tokens), size, -1))
    done, passes = [1] * len(examples), 0
    while left := [row for row, each in enumerate(examples) if done[row] < len(each.answer)]:
        hidden = torch.cat([filled[row][done[row] - 1] for row in left])
        anchors = torch.tensor([examples[row].answer[done[row] - 1] for row in left])
        proposed = drafter.propose(hidden, anchors, frozen).tokens.view(len(left), -1)
        for row, drafts in zip(left, proposed, strict=True):
            pairs = zip(drafts.tolist(), examples[row].answer[done[row] :], strict=False)
            done[row] += [*(draft == token for draft, token in pairs), False].index(False) + 1
        passes += len(left)
    return sum(len(each.answer) - 1 for each in examples) / passes
