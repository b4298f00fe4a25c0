"""AdamW over data-parallel replicas, with the fp32 master weights and state split among them."""

import contextlib
import math
import threading
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime.streams import Mark, SideStream, Span
from .replica import Replica

_WARM_UP_SHARE = 0.04
_MAX_GRADIENT_NORM = 1.0


class Update(NamedTuple):
    figures: Tensor  # on the host, and valid from the end of `work`
    learning_rate: float
    work: Span

    def loss_and_gradient_norm(self) -> tuple[float, float]:
        self.work.end.wait()
        loss, norm = self.figures.tolist()
        if not math.isfinite(loss + norm):
            raise FloatingPointError(
                f"the loss is {loss} and the gradient norm {norm}: lower --learning-rate, or check "
                "that the target's hidden states are finite"
            )
        return loss, norm


def learning_rate_at(step: int, steps: int, peak: float) -> float:
    """Linear warm-up, then cosine decay. `step` counts from 0."""
    warm_up = math.ceil(steps * _WARM_UP_SHARE)
    if step < warm_up:
        return peak * (step + 1) / warm_up
    return peak * (1 + math.cos(math.pi * (step + 1 - warm_up) / (steps + 1 - warm_up))) / 2


class ShardedOptimizer:
    """Every drafter thread calls `step` with its rank, and updates the weights that it owns.

    Barriers, not locks, separate the phases in which threads read and write each other's tensors.
    Every sum runs in a fixed order. On a GPU the barriers order the queueing of work, and no thread
    waits for its results.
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
        self._owners = {name: rank for rank, shard in enumerate(self._shards) for name in shard}
        self._updated = [Mark(replica.device) for replica in replicas]
        # Each rank's sum of squared gradients and its loss, on its own device.
        self._partial_sums = [torch.zeros(2) for _ in replicas]
        devices = list(dict.fromkeys(replica.device for replica in replicas))
        self._side_streams = [{device: SideStream(device) for device in devices} for _ in replicas]

    @property
    def master_weights(self) -> dict[str, Tensor]:
        return {name: weight for shard in self._shards for name, weight in shard.items()}

    def abort(self) -> None:
        self._barrier.abort()

    @torch.no_grad()
    def step(self, rank: int, learning_rate: float) -> Update:
        own, shard = self._replicas[rank], self._shards[rank]
        gradients = [own.gradients[name] for name in shard]
        self._barrier.wait()  # every replica has queued its whole backward pass
        loss_weight = math.fsum(replica.loss_weight for replica in self._replicas)
        start = self._add_others_gradients(rank)
        norms = torch._foreach_norm(gradients) if gradients else [own.loss.new_zeros(())]
        self._partial_sums[rank] = torch.stack(
            [torch.stack(norms).double().square().sum(), own.loss]
        )

        self._barrier.wait()  # work queued from here on follows every reader of the gradients
        squares, loss = torch.stack([sums.to(own.device) for sums in self._partial_sums]).sum(0)
        norm = squares.sqrt() / loss_weight
        if gradients:
            scale = _MAX_GRADIENT_NORM / norm.clamp(min=_MAX_GRADIENT_NORM) / loss_weight
            torch._foreach_mul_(gradients, scale.float())
        for master, gradient in zip(shard.values(), gradients, strict=True):
            master.grad = gradient
        self._optimizers[rank].param_groups[0]["lr"] = learning_rate
        self._optimizers[rank].step()
        for name, master in shard.items():
            own.weights[name].copy_(master)
        own.reset()
        figures = torch.stack([loss / loss_weight, norm]).to("cpu", non_blocking=True)
        self._updated[rank] = Mark(own.device)

        self._barrier.wait()  # every shard's update is queued
        self._fetch_others_weights(rank)
        return Update(figures, learning_rate, Span(start, self._updated[rank]))

    def _add_others_gradients(self, rank: int) -> Mark:
        """Fetch each once it is complete, beside the backward of earlier layers.

        Return the point where all replicas have finished their backward.
        """
        own = self._replicas[rank]
        for name in filter(self._shards[rank].__contains__, own.written):
            for other in self._replicas:
                if other is not own:
                    with self._beside(rank, other, own.written[name], other.written[name]):
                        own.gradients[name] += other.gradients[name].to(own.device)
        for replica in self._replicas:
            next(reversed(replica.written.values())).hold(own.device)
        finished = Mark(own.device)
        self._side_streams[rank][own.device].join()
        return finished

    def _fetch_others_weights(self, rank: int) -> None:
        """In the order of use, which is the reverse of backward's, beside the next forward."""
        own = self._replicas[rank]
        for name in reversed(own.written):
            if (owner := self._owners[name]) != rank:
                other = self._replicas[owner]
                with self._beside(rank, other, self._updated[rank], self._updated[owner]):
                    own.weights[name].copy_(other.weights[name])
                    own.arrivals[name] = Mark(own.device)

    @contextlib.contextmanager
    def _beside(self, rank: int, source: Replica, *after: Mark) -> Iterator[None]:
        """Torch runs a copy on the source's current stream, in step with the destination's."""
        streams, device = self._side_streams[rank], self._replicas[rank].device
        with streams[source.device].current(), streams[device].current():
            for mark in after:
                mark.hold(device)
            yield
