"""One drafter thread's copy of the model, and the gradients that it has summed so far."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._model.drafter import Drafter, FrozenEnds
from .._model.loss import scored_slots, weighted_loss
from .compiled import LayerRunner
from .plan import Plan
from .target_worker import HiddenStates


class Replica:
    def __init__(
        self,
        plan: Plan,
        weights: dict[str, Tensor],
        ends: FrozenEnds,
        head_row_of_token: Tensor,
        layers: LayerRunner,
    ) -> None:
        self._plan, self._ends, self._layers = plan, ends, layers
        self._head_row_of_token = head_row_of_token
        self.device = ends.head.device
        own = {
            name: weight.to(self.device, plan.drafter_dtype, copy=True)
            for name, weight in weights.items()
        }
        self._drafter = Drafter.with_weights(plan.drafter, own)
        self.weights = dict(self._drafter.named_parameters())
        # Sums, not means: they are divided once, by the whole step's weight.
        self.gradients = {
            name: torch.zeros_like(weight, dtype=torch.float32)
            for name, weight in self.weights.items()
        }
        self.loss = torch.zeros((), dtype=torch.float64, device=self.device)
        self.loss_weight = 0.0

    def accumulate(self, position: int, states: HiddenStates) -> None:
        """Add the loss and gradients of the sample at this position of the schedule."""
        plan, device = self._plan, self.device
        sample = plan.samples[plan.schedule.sample_at(position)]
        ids, supervised = torch.from_numpy(sample.ids).long(), torch.from_numpy(sample.supervised)
        anchors = torch.from_numpy(plan.schedule.anchors_at(position, sample, plan.anchors))
        scored = scored_slots(anchors, supervised, plan.drafter.block_size, plan.loss_decay)
        if states.final is None:
            labels = self._head_row_of_token[ids[scored.positions]].to(device)
        else:  # the target's distribution for a token comes from the position before it
            labels = states.final.to(device)[scored.positions.to(device) - 1]

        # Padding rows lie after every anchor, and padding blocks are not scored.
        length, blocks = self._layers.padded_shape(len(ids), len(anchors))
        taps = F.pad(states.taps.to(device), (0, 0, 0, length - len(ids)))
        anchors = F.pad(anchors, (0, blocks - len(anchors)))
        hidden = self._drafter(
            taps,
            anchors.to(device),
            ids[anchors].to(device),
            self._ends.embedding,
            self._layers.run,
        )
        loss = weighted_loss(
            hidden.index_select(0, scored.rows.to(device)),
            labels,
            scored.weights.to(device),
            self._ends,
        )
        gradients = torch.autograd.grad(loss, list(self.weights.values()))
        for total, gradient in zip(self.gradients.values(), gradients, strict=True):
            total += gradient
        self.loss += loss.detach()
        self.loss_weight += scored.weights.double().sum().item()

    def reset(self) -> None:
        for total in (self.loss, *self.gradients.values()):
            total.zero_()
        self.loss_weight = 0.0
