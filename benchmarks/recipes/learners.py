"""Our training step and SpecForge's, each run until a budget of CPU time is spent."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from corpus import Example
from specforge_peer import import_specforge, specforge_model
from torch import Tensor

from dflash_reference._data.schedule import Schedule
from dflash_reference._drafters.architectures import initial_weights
from dflash_reference._drafters.config import DrafterConfig
from dflash_reference._drafters.cross_entropy import LinearCrossEntropy
from dflash_reference._drafters.dflash.model import DFlashObjective
from dflash_reference._drafters.position_weights import position_weights
from dflash_reference._target.model import HiddenStates, Target
from dflash_reference._training.optimizer import ShardedOptimizer, learning_rate_at
from dflash_reference._training.packing import Document, Packer, ShapeBuckets
from dflash_reference._training.replica import Replica, StepFunctions

_TICKS = 1000  # the learning rate follows the clock, as if the budget were this many steps


@dataclass(frozen=True)
class Recipe:
    labels: str = "data"
    position_weights: str = "decay"
    vocabulary: str = "seen"
    learning_rate: float = 1e-3
    anchors: int = 32


class Learned(NamedTuple):
    weights: dict[str, Tensor]
    steps: int


@dataclass(frozen=True)
class Course:
    """What all learners get. A step takes one example, in an order that the seed fixes."""

    target: Target
    shape: DrafterConfig
    examples: list[Example]
    seconds: float

    def _steps(self, schedule: Schedule) -> Iterator[tuple[int, int, Example]]:
        """Each step's number, tick and example. There is always one."""
        start = time.process_time()
        for step in itertools.count():
            tick = int(_TICKS * (time.process_time() - start) / self.seconds)
            if step and tick >= _TICKS:
                return
            yield step, min(tick, _TICKS - 1), self.examples[schedule.sample_at(step)]

    def ours(self, recipe: Recipe, seed: int) -> Learned:
        shape, frozen = self.shape, self.target.embed_and_head
        soft, head_rows = recipe.labels == "target", np.arange(shape.vocab_size)
        if recipe.vocabulary == "seen":
            seen = np.unique(np.concatenate([each.answer for each in self.examples]))
            frozen, head_rows = (
                frozen.with_head_rows(torch.tensor(seen)),
                seen.searchsorted(head_rows),
            )
        weights = initial_weights(shape, seed)  # as SpecForge's: the final norm starts at 1
        longest = max(len(each.taps) for each in self.examples)
        buckets = ShapeBuckets.up_to(longest, recipe.anchors, shape.block_size, static=False)
        functions = StepFunctions(compiled=False, on_gpu=False)
        by_position = position_weights(recipe.position_weights, shape.block_size)
        objective = DFlashObjective(shape, by_position, None if soft else head_rows)
        replica = Replica(shape, weights, objective, LinearCrossEntropy(frozen), functions, buckets)
        optimizer, packer = ShardedOptimizer([replica], weights), Packer(buckets, objective)

        schedule = Schedule(len(self.examples), 0, 1, seed)
        for step, tick, example in self._steps(schedule):
            anchors = schedule.anchors_at(step, example.sample, recipe.anchors)
            states = HiddenStates([example.taps], [example.final] * soft)
            replica.accumulate(packer.pack([Document(example.sample, anchors)]), [states])
            optimizer.step(0, learning_rate_at(tick, _TICKS, recipe.learning_rate))
        return Learned(optimizer.master_weights, step + 1)

    def specforge(self, folder: Path, recipe: Recipe, seed: int) -> Learned:
        """Without its recomputation of the logits, and with the DFlash paper's warm-up and clip."""
        make_optimizer = import_specforge(folder, "optimizer").BF16Optimizer
        torch.manual_seed(seed)
        model = specforge_model(
            folder,
            self.shape,
            self.target.embed_and_head,
            num_anchors=recipe.anchors,
            loss_type={"decay": "dflash", "dpace": "dpace"}[recipe.position_weights],
            loss_decay_gamma=position_weights("decay", self.shape.block_size).rate,
            objective_chunk_blocks=0,
        )
        settings = {"max_grad_norm": 1.0, "warmup_ratio": 0.04, "total_steps": _TICKS}
        optimizer, ticks = make_optimizer(model.draft_model, recipe.learning_rate, **settings), 0

        schedule = Schedule(len(self.examples), 0, 1, seed)
        for step, tick, example in self._steps(schedule):
            ids = torch.tensor([example.prompt + example.answer])
            supervised = torch.tensor(example.sample.supervised[None]).float()
            model(ids, example.taps[None], supervised)[0].backward()
            for _ in range(ticks, tick):
                optimizer.scheduler.step()
            optimizer.step()  # which also moves its schedule on
            ticks, steps = max(ticks, tick) + 1, step + 1
        return Learned(model.draft_model.state_dict(), steps)
