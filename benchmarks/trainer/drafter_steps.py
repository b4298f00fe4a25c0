"""One drafter step, ours and the baselines'. Each draws anchors, builds masks and runs backward."""

import functools
import gc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from common import DEVICE, ON_GPU, Size, random_matrix, random_weights, synchronize
from plans import plan_of_one_step
from specforge_peer import specforge_model
from speculators_peer import speculators_model
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from dflash_reference._data.schedule import Schedule
from dflash_reference._data.token_store import Sample
from dflash_reference._drafters.architectures import build_drafter
from dflash_reference._drafters.backbone import EmbedAndHead
from dflash_reference._drafters.layers import attend
from dflash_reference._drafters.masks import Blocks
from dflash_reference._target.model import HiddenStates
from dflash_reference._training.packing import Document
from dflash_reference._training.pipeline import Pipeline

DECAY = 13.0
_PLAIN_LOSS_ROWS = 2048
COMPARED_WEIGHT = "layers.0.self_attn.q_proj.weight"  # its gradient has been through every layer


class Step:
    """The inputs, which are the same for every kind of step."""

    def __init__(self, size: Size) -> None:
        self.size, self.config = size, size.drafter
        vocabulary, width = self.config.vocab_size, self.config.hidden_size
        ids = np.random.default_rng(0).integers(vocabulary, size=size.tokens, dtype=np.int32)
        self.sample = Sample(ids, np.ones(size.tokens, dtype=bool))
        torch.manual_seed(1)
        self.frozen = EmbedAndHead(*(random_matrix(vocabulary, width) for _ in range(2)), None)
        self.taps = random_matrix(size.tokens, len(self.config.target_layer_ids) * width, scale=1)

    def draw_anchors(self) -> Any:
        return Schedule(1, 1, 1, seed=0).anchors_at(0, self.sample, self.size.anchors)

    def __call__(self) -> None:
        raise NotImplementedError

    def gradient(self) -> Tensor | None:
        """Of the mean loss by COMPARED_WEIGHT, if the anchors are those of `draw_anchors`."""
        return None


class OurStep(Step):
    """As in training, the taps come from host memory in each step."""

    def __init__(self, size: Size, **settings: Any) -> None:
        """Take `train`'s defaults for this size, but for `settings`."""
        super().__init__(size)
        self.taps = self.taps.to("cpu", non_blocking=True)
        plan = plan_of_one_step(size, **settings)
        self.settings = plan.resolved()
        pipeline = Pipeline(plan, [], self.frozen, first_weights=random_weights(self.config))
        (worker,) = pipeline.drafter_workers
        self.replica, self._packer = worker.replica, worker.packer
        del pipeline, worker
        gc.collect()  # of the optimizer, which the baselines' steps lack too
        synchronize()

    def __call__(self) -> None:
        pack = self._packer.pack([Document(self.sample, self.draw_anchors())])
        self.replica.accumulate(pack, [HiddenStates([self.taps])])

    def gradient(self) -> Tensor | None:
        if not self.settings.loss_decay:  # D-PACE has another loss than the baselines
            return None
        return self.replica.gradients[COMPARED_WEIGHT] / self.replica.loss_weight


class PlainStep(Step):
    """Eager layers, compiled attention, and checkpointing of the layers and the loss."""

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        self._drafter = build_drafter(self.config, random_weights(self.config))
        self._attend = torch.compile(attend) if ON_GPU else attend
        self._ids = torch.from_numpy(self.sample.ids).to(DEVICE, torch.long)

    def __call__(self) -> None:
        drafter, tokens = self._drafter, self.size.tokens
        recomputed: Callable[..., Tensor] = functools.partial(checkpoint, use_reentrant=False)
        drafter.zero_grad()
        anchors = torch.from_numpy(self.draw_anchors()).to(DEVICE)
        blocks = Blocks(anchors, torch.zeros_like(anchors), self._ids[anchors])
        context = drafter.context(self.taps, torch.arange(tokens, device=DEVICE))
        slots, rotation = drafter.masked_blocks(blocks, self.frozen.embedding)
        masks = drafter.layer_masks(blocks, tokens, tiled=ON_GPU)
        for layer, keys_values, mask in zip(drafter.layers, context, masks, strict=True):
            slots = recomputed(layer, slots, rotation, keys_values, mask, self._attend)

        slot = torch.arange(self.config.block_size, device=DEVICE)
        predicted = anchors[:, None] + slot
        weights = (((slot > 0) & (predicted < tokens)) * torch.exp((1 - slot) / DECAY)).flatten()
        labels = self._ids[predicted.clamp(max=tokens - 1)].flatten()
        parts = (each.split(_PLAIN_LOSS_ROWS) for each in (drafter.norm(slots), labels, weights))
        total = sum(recomputed(self._loss, *part) for part in zip(*parts, strict=True))
        (total / weights.sum()).backward()

    def _loss(self, hidden: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        return (
            F.cross_entropy(self.frozen.logits(hidden).float(), labels, reduction="none") @ weights
        )

    def gradient(self) -> Tensor | None:
        return self._drafter.get_parameter(COMPARED_WEIGHT).grad


class SpecForgeStep(Step):
    """SpecForge 0.2.0 in its fast setting, without checkpointing."""

    def __init__(self, size: Size, folder: Path) -> None:
        super().__init__(size)
        self._model = specforge_model(
            folder, self.config, self.frozen, num_anchors=size.anchors, loss_decay_gamma=DECAY
        )
        self._model.draft_model.load_state_dict(random_weights(self.config))
        self._ids = torch.from_numpy(self.sample.ids).to(DEVICE, torch.long)[None]

    def __call__(self) -> None:
        self._model.zero_grad()
        self._model(self._ids, self.taps[None], torch.ones_like(self._ids).float())[0].backward()


class SpeculatorsStep(Step):
    """speculators 0.9.0 with hard labels and D-PACE. On a GPU it compiles its whole forward."""

    def __init__(self, size: Size, folder: Path) -> None:
        super().__init__(size)
        weights = random_weights(self.config)
        self._model, self._loss = speculators_model(folder, self.config, self.frozen, weights)
        self._ids = torch.from_numpy(self.sample.ids).to(DEVICE, torch.long)[None]
        # It takes its labels from the target's logits.
        self._final = random_matrix(1, size.tokens, self.config.hidden_size, scale=1)

    def __call__(self) -> None:
        self._model.zero_grad()
        _, loss, _ = self._model(
            hidden_states=self.taps[None],
            input_ids=self._ids,
            loss_mask=torch.ones_like(self._ids),
            verifier_last_hidden_states=self._final,
            document_ids=torch.zeros_like(self._ids),
            loss_config=self._loss,
            max_anchors=self.size.anchors,
            per_position_loss_weight="dpace",
        )
        loss.backward()
