"""One drafter thread's share of the master weights, and its update, which stays on one device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._concurrency.cuda_graphs import GraphRecorder, RepeatedCall
from .muon import Muon, suits_muon
from .replica import Replica

_MAX_GRADIENT_NORM = 1.0


class Shard:
    def __init__(
        self,
        replica: Replica,
        weights: dict[str, Tensor],
        ranks: int,
        weight_decay: float,
        use_muon: bool,
        cuda_graphs: bool,
    ) -> None:
        self._replica, device = replica, replica.device
        self.masters = {
            name: weights[name].to(device, torch.float32, copy=True) for name in weights
        }
        self.optimizers = _optimizers(self.masters, weight_decay, use_muon)
        self._gradients = [replica.gradients[name] for name in weights]
        self._all_sums = replica.loss.new_zeros(ranks, 3)
        self._rate: float | Tensor = 0.0
        # The sum of the squared gradients, the replica's loss, and the loss's weight.
        self.partial_sums: Callable[[], Tensor] = self._partial_sums
        self._apply: Callable[[], Tensor] = self._clip_and_step
        if cuda_graphs and not use_muon:  # whose momentum is computed on the host
            self._rate = torch.zeros((), dtype=torch.float32, device=device)
            recorder = GraphRecorder(device)
            self.partial_sums = RepeatedCall(self._partial_sums, recorder)
            self._apply = RepeatedCall(self._clip_and_step, recorder)

    def update(self, all_sums: list[Tensor], learning_rate: float) -> Tensor:
        """Take a step, given each rank's `partial_sums`. Return the loss and the gradient norm."""
        torch.stack([sums.to(self._replica.device) for sums in all_sums], out=self._all_sums)
        if isinstance(self._rate, Tensor):
            self._rate.fill_(learning_rate)
        else:
            self._rate = learning_rate
        return self._apply()

    def _partial_sums(self) -> Tensor:
        own = self._replica
        norms = torch._foreach_norm(self._gradients) if self.masters else [own.loss.new_zeros(())]
        return torch.stack([torch.stack(norms).double().square().sum(), own.loss, own.loss_weight])

    def _clip_and_step(self) -> Tensor:
        own, masters = self._replica, list(self.masters.values())
        squares, loss, total_weight = self._all_sums.sum(0)
        norm = squares.sqrt() / total_weight
        if masters:
            scale = _MAX_GRADIENT_NORM / norm.clamp(min=_MAX_GRADIENT_NORM) / total_weight
            torch._foreach_mul_(self._gradients, scale.float())
            for master, gradient in zip(masters, self._gradients, strict=True):
                master.grad = gradient
            # torch refuses a capture without `capturable`, and warns of a plain step with it.
            is_captured = norm.is_cuda and torch.cuda.is_current_stream_capturing()
            for optimizer in dict.fromkeys(self.optimizers.values()):
                for group in optimizer.param_groups:
                    group.update(lr=self._rate, capturable=is_captured)
                optimizer.step()
            torch._foreach_copy_([own.weights[name] for name in self.masters], masters)
        own.zero_sums()
        return torch.stack([loss / total_weight, norm])


def _optimizers(
    shard: dict[str, Tensor], weight_decay: float, use_muon: bool
) -> dict[str, torch.optim.Optimizer]:
    """Give each weight its optimizer."""
    hidden = {name: each for name, each in shard.items() if use_muon and suits_muon(name, each)}
    weights = [each for name, each in shard.items() if name not in hidden]
    # Only matrices decay: a norm's weight or a convolution's kernel belongs near 1, not 0.
    matrices: dict[str, Any] = {"params": [each for each in weights if each.dim() == 2]}
    others = {"params": [each for each in weights if each.dim() != 2], "weight_decay": 0.0}
    adamw = torch.optim.AdamW([matrices, others], weight_decay=weight_decay, fused=True)
    chosen: dict[str, torch.optim.Optimizer] = dict.fromkeys(shard, adamw)
    if hidden:
        chosen.update(dict.fromkeys(hidden, Muon(hidden.values(), weight_decay)))
    return chosen
