"""The optimizer of data-parallel replicas, with sharded fp32 weights and moments (ZeRO-1)."""

import contextlib
import itertools
import math
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.copies import safe_copies
from .._base.tensor_files import HostTensor
from .._concurrency.barrier import Barrier
from .._concurrency.processes import Processes
from .._concurrency.streams import Event, SideStream, Span
from .._settings.training import WARMUP_RATIO
from .muon import Muon, suits_muon
from .packing import assign_largest_first
from .replica import Replica

_MAX_GRADIENT_NORM = 1.0
_MOMENTS = ("exp_avg", "exp_avg_sq")
_UPDATE_TIMEOUT_SECONDS = 15.0


class Update(NamedTuple):
    figures: Tensor  # on the host, and valid from the end of `work`
    learning_rate: float
    work: Span

    def loss_and_gradient_norm(self) -> tuple[float, float]:
        self.work.end.synchronize()
        loss, norm = self.figures.tolist()
        return loss, norm


def weights_in(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Pick the master weights out of what `ShardedOptimizer.snapshot` gave."""
    return {key.removeprefix("weight/"): state[key] for key in state if key.startswith("weight/")}


def learning_rate_at(
    step: int, steps: int, peak: float, warmup_ratio: float = WARMUP_RATIO
) -> float:
    """Linear warm-up, then cosine decay. `step` counts from 0."""
    warm_up = math.ceil(steps * warmup_ratio)
    if step < warm_up:
        return peak * (step + 1) / warm_up
    return peak * (1 + math.cos(math.pi * (step + 1 - warm_up) / (steps + 1 - warm_up))) / 2


def _optimizers(
    shard: dict[str, Tensor], weight_decay: float, use_muon: bool
) -> dict[str, torch.optim.Optimizer]:
    """Give each weight its optimizer."""
    hidden = {name: each for name, each in shard.items() if use_muon and suits_muon(name, each)}
    weights = [each for name, each in shard.items() if name not in hidden]
    # Only matrices decay: a norm's weight or a convolution's kernel belongs near 1, not 0.
    matrices: dict[str, Any] = {"params": [each for each in weights if each.dim() == 2]}
    others = {"params": [each for each in weights if each.dim() != 2], "weight_decay": 0.0}
    groups = [matrices, others] if weight_decay else [{"params": weights}]  # each costs launches
    adamw = torch.optim.AdamW(groups, weight_decay=weight_decay, fused=True)
    chosen: dict[str, torch.optim.Optimizer] = dict.fromkeys(shard, adamw)
    if hidden:
        chosen.update(dict.fromkeys(hidden, Muon(hidden.values(), weight_decay)))
    return chosen


class ShardedOptimizer:
    """Every drafter thread calls `step` with its rank, and updates the weights that it owns.

    Barriers, not locks, separate the phases in which threads read and write each other's tensors.
    Every sum runs in a fixed order. On a GPU the barriers order the queueing of work, and no thread
    waits for its results. An update that one thread begins, all finish, so a run that is stopped at
    any moment holds the state after a whole step.
    """

    def __init__(
        self,
        replicas: list[Replica],
        weights: dict[str, Tensor],
        processes: Processes | None = None,
        weight_decay: float = 0.0,
        use_muon: bool = False,
    ) -> None:
        self._replicas, self._processes = replicas, processes or Processes()
        self._summed, self._updated_all = Barrier(len(replicas)), Barrier(len(replicas))
        self._ready_to_update = Barrier(len(replicas), on_opening=self._begin_update)
        self._changed = threading.Condition()  # guards the next three
        self._steps, self._updating, self._is_torn = 0, 0, False
        sizes = {name: weights[name].numel() for name in sorted(weights)}
        self._shards = [
            {name: weights[name].to(own.device, torch.float32, copy=True) for name in names}
            for own, names in zip(replicas, assign_largest_first(sizes, len(replicas)), strict=True)
        ]
        self._optimizers = [_optimizers(shard, weight_decay, use_muon) for shard in self._shards]
        self._owners = {name: rank for rank, shard in enumerate(self._shards) for name in shard}
        self._updated = [Event(replica.device) for replica in replicas]
        # Each rank's sum of squared gradients, its loss and the loss's weight, on its own device.
        self._partial_sums = [torch.zeros(3) for _ in replicas]
        devices = list(dict.fromkeys(replica.device for replica in replicas))
        self._side_streams = [{device: SideStream(device) for device in devices} for _ in replicas]
        self._downloads = {device: SideStream(device) for device in devices}

    @property
    def master_weights(self) -> dict[str, Tensor]:
        return {name: weight for shard in self._shards for name, weight in shard.items()}

    @property
    def whole_step(self) -> int | None:
        """How many updates the state holds, unless one is half done."""
        with self._changed:
            return None if self._updating or self._is_torn else self._steps

    def snapshot(self) -> dict[str, HostTensor]:
        """Copy the weights and moments to the host, beside other work but between two updates."""
        state, arrivals = {}, []
        for shard, optimizers in zip(self._shards, self._optimizers, strict=True):
            for name, master in shard.items():
                own = optimizers[name].state[master]
                parts = {"weight": master} | {kind: own[kind] for kind in _MOMENTS if kind in own}
                flat = list(map(torch.flatten, parts.values()))
                copies, arrival = self._downloads[master.device].download(flat)
                arrivals.append(arrival)
                for kind, pieces in zip(parts, copies, strict=True):
                    state[f"{kind}/{name}"] = HostTensor(master.shape, pieces)
        for arrival in arrivals:
            arrival.synchronize()
        return dict(sorted(state.items()))

    def restore_moments(self, state: Mapping[str, Tensor], steps: int) -> None:
        self._steps = steps
        for shard, optimizers in zip(self._shards, self._optimizers, strict=True):
            for name, master in shard.items():
                kinds = [kind for kind in _MOMENTS if f"{kind}/{name}" in state]
                moments = {kind: state[f"{kind}/{name}"].to(master, copy=True) for kind in kinds}
                optimizers[name].state[master] = {"step": master.new_full((), steps), **moments}

    def abort(self) -> None:
        """Let no further update begin."""
        self._summed.close()
        self._ready_to_update.close()

    def await_update(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._updating, _UPDATE_TIMEOUT_SECONDS)

    def _begin_update(self) -> None:
        with self._changed:
            self._steps, self._updating = self._steps + 1, len(self._replicas)

    @torch.no_grad()
    @safe_copies()
    def step(self, rank: int, learning_rate: float) -> Update:
        own, shard = self._replicas[rank], self._shards[rank]
        gradients = [own.gradients[name] for name in shard]
        self._summed.wait()  # every replica has queued its whole backward pass
        start = self._add_others_gradients(rank)
        if self._processes.launch.size > 1:
            self._add_other_processes(rank)
        norms = torch._foreach_norm(gradients) if gradients else [own.loss.new_zeros(())]
        squares = torch.stack(norms).double().square().sum()
        self._partial_sums[rank] = torch.stack([squares, own.loss, own.loss_weight])

        self._ready_to_update.wait()  # later work follows every reader of the gradients
        try:
            figures = self._update(rank, gradients, learning_rate)
            self._updated_all.wait()  # every shard's update is queued
            self._fetch_others_weights(rank)
        except BaseException:
            self._is_torn = True
            self._updated_all.close()
            raise
        finally:
            with self._changed:
                self._updating -= 1
                self._changed.notify_all()
        return Update(figures, learning_rate, Span(start, self._updated[rank]))

    def _update(self, rank: int, gradients: list[Tensor], learning_rate: float) -> Tensor:
        own, shard = self._replicas[rank], self._shards[rank]
        parts = [sums.to(own.device) for sums in self._partial_sums]
        squares, loss, total_weight = torch.stack(parts).sum(0)
        norm = squares.sqrt() / total_weight
        if gradients:
            scale = _MAX_GRADIENT_NORM / norm.clamp(min=_MAX_GRADIENT_NORM) / total_weight
            torch._foreach_mul_(gradients, scale.float())
        for master, gradient in zip(shard.values(), gradients, strict=True):
            master.grad = gradient
        for optimizer in dict.fromkeys(self._optimizers[rank].values()):
            for group in optimizer.param_groups:
                group["lr"] = learning_rate
            optimizer.step()
        if shard:
            torch._foreach_copy_([own.weights[name] for name in shard], list(shard.values()))
        own.reset()
        figures = torch.stack([loss / total_weight, norm]).to("cpu", non_blocking=True)
        self._updated[rank] = Event(own.device)
        return figures

    def _add_other_processes(self, rank: int) -> None:
        """All-reduce on the first thread, by name: other processes may shard differently."""
        self._summed.wait()
        if rank == 0:
            first, *others = self._replicas
            for other in others:
                first.loss += other.loss.to(first.device)
                first.loss_weight += other.loss_weight.to(first.device)
                torch._foreach_zero_([other.loss, other.loss_weight])
            owners = sorted(self._owners.items())
            sums = [self._replicas[owner].gradients[name] for name, owner in owners]
            self._processes.all_reduce([first.loss, first.loss_weight, *sums], first.device)
        self._summed.wait()

    def _add_others_gradients(self, rank: int) -> Event:
        """Sum this shard's gradients, each once it is complete, beside earlier layers' backward.

        Return the point where all replicas have finished their backward.
        """
        own = self._replicas[rank]
        others = [other for other in self._replicas if other is not own]
        shard = filter(self._shards[rank].__contains__, own.written if others else ())
        for written, group in itertools.groupby(shard, own.written.__getitem__):
            names = list(group)
            for other in others:
                events = {other.written[name] for name in names}
                with self._on_side_streams(rank, other, written, *events):
                    theirs = [other.gradients[name] for name in names]
                    if other.device != own.device:
                        theirs = [gradient.to(own.device) for gradient in theirs]
                    torch._foreach_add_([own.gradients[name] for name in names], theirs)
        for replica in self._replicas:
            replica.last_written.wait(own.device)
        finished = Event(own.device)
        self._side_streams[rank][own.device].join()
        return finished

    def _fetch_others_weights(self, rank: int) -> None:
        """Copy in the other shards' weights beside the next forward, in the order of their use."""
        own = self._replicas[rank]
        foreign = [name for name in reversed(own.written) if self._owners[name] != rank]
        for names in own.in_groups(foreign):  # backward wrote them last to first
            for owner in {self._owners[name] for name in names}:
                other, part = self._replicas[owner], [n for n in names if self._owners[n] == owner]
                with self._on_side_streams(rank, other, self._updated[rank], self._updated[owner]):
                    ours: list[Tensor] = [own.weights[name] for name in part]
                    torch._foreach_copy_(ours, [other.weights[name] for name in part])
                    own.arrivals.update(dict.fromkeys(part, Event(own.device)))

    @contextlib.contextmanager
    def _on_side_streams(self, rank: int, source: Replica, *after: Event) -> Iterator[None]:
        """Make both devices' side streams current: torch copies on the source's, and syncs both."""
        streams, device = self._side_streams[rank], self._replicas[rank].device
        with contextlib.ExitStack() as current:
            for each in dict.fromkeys((source.device, device)):
                current.enter_context(streams[each].current())
            for event in after:
                event.wait(device)
            yield
