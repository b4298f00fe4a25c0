"""AdamW over data-parallel replicas, with the fp32 master weights and state split among them."""

import math
import threading
from typing import NamedTuple

import torch
from torch import Tensor

from .replica import Replica

_WARM_UP_SHARE = 0.04
_MAX_GRADIENT_NORM = 1.0


class Update(NamedTuple):
    loss: float
    gradient_norm: float
    learning_rate: float


def learning_rate_at(step: int, steps: int, peak: float) -> float:
    """Linear warm-up, then cosine decay. `step` counts from 0."""
    warm_up = math.ceil(steps * _WARM_UP_SHARE)
    if step < warm_up:
        return peak * (step + 1) / warm_up
    return peak * (1 + math.cos(math.pi * (step + 1 - warm_up) / (steps + 1 - warm_up))) / 2


class ShardedOptimizer:
    """Every drafter thread calls `step` with its rank, and updates the weights that it owns.

    Barriers, not locks, separate the phases in which threads read and write each other's tensors.
    Every sum runs in a fixed order. On a GPU all work goes to the default stream, so it runs in
    the order in which the barriers let it be queued.
    """

    def __init__(self, replicas: list[Replica], weights: dict[str, Tensor]) -> None:
        self._replicas = replicas
        self._barrier = threading.Barrier(len(replicas))
        self._shards: list[dict[str, Tensor]] = [{} for _ in replicas]
        sizes = [0] * len(replicas)
        for name, weight in sorted(weights.items(), key=lambda item: -item[1].numel()):
            rank = sizes.index(min(sizes))
            self._shards[rank][name] = weight.to(replicas[rank].device, torch.float32, copy=True)
            sizes[rank] += weight.numel()
        self._optimizers = [
            torch.optim.AdamW([{"params": list(shard.values())}], weight_decay=0.0, fused=True)
            for shard in self._shards
        ]
        self._norms = dict.fromkeys(weights, 0.0)

    @property
    def master_weights(self) -> dict[str, Tensor]:
        return {name: weight for shard in self._shards for name, weight in shard.items()}

    def abort(self) -> None:
        self._barrier.abort()

    @torch.no_grad()
    def step(self, rank: int, learning_rate: float) -> Update:
        own, shard = self._replicas[rank], self._shards[rank]
        self._barrier.wait()  # all gradients are complete
        loss_weight = math.fsum(replica.loss_weight for replica in self._replicas)
        loss = math.fsum(replica.loss.item() for replica in self._replicas) / loss_weight
        for name in shard:
            for other in self._replicas:
                if other is not own:
                    own.gradients[name] += other.gradients[name].to(own.device)
        if shard:
            norms = torch.stack([own.gradients[name].norm() for name in shard])
            self._norms.update(zip(shard, norms.tolist(), strict=True))

        self._barrier.wait()  # all norms are known, and nobody reads another's gradients
        norm = math.hypot(*self._norms.values()) / loss_weight
        if not math.isfinite(loss + norm):
            raise FloatingPointError(
                f"the loss is {loss} and the gradient norm {norm}: lower --learning-rate, or check "
                "that the target's hidden states are finite"
            )
        scale = _MAX_GRADIENT_NORM / max(norm, _MAX_GRADIENT_NORM) / loss_weight
        for name, master in shard.items():
            master.grad = own.gradients[name].mul_(scale)
        self._optimizers[rank].param_groups[0]["lr"] = learning_rate
        self._optimizers[rank].step()
        for name, master in shard.items():
            rounded = master.to(own.weights[name].dtype)
            for replica in self._replicas:
                replica.weights[name].copy_(rounded)
        own.reset()

        self._barrier.wait()  # all replicas hold the new weights
        return Update(loss, norm, learning_rate)
