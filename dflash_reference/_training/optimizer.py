"""The optimizer of data-parallel replicas, with sharded fp32 weights and moments (ZeRO-1)."""

import contextlib
import itertools
import math
import threading
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.copies import safe_copies
from .._base.tensor_files import HostTensor
from .._concurrency.barrier import Barrier
from .._concurrency.processes import Processes
from .._concurrency.streams import Event, SideStream, Span
from .._settings.training import WARMUP_RATIO
from .packing import assign_largest_first
from .replica import Replica
from .shard import Shard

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
        cuda_graphs: bool = False,
    ) -> None:
        self._replicas, self._processes = replicas, processes or Processes()
        self._summed, self._updated_all = Barrier(len(replicas)), Barrier(len(replicas))
        self._ready_to_update = Barrier(len(replicas), on_opening=self._begin_update)
        self._changed = threading.Condition()  # guards the next three
        self._steps, self._updating, self._is_torn = 0, 0, False
        sizes = {name: weights[name].numel() for name in sorted(weights)}
        shares = assign_largest_first(sizes, len(replicas))
        settings = len(replicas), weight_decay, use_muon, cuda_graphs
        self._shards = [
            Shard(own, {name: weights[name] for name in names}, *settings)
            for own, names in zip(replicas, shares, strict=True)
        ]
        self._owners = {name: rank for rank, names in enumerate(shares) for name in names}
        self._updated = [Event(replica.device) for replica in replicas]
        self._partial_sums = [torch.zeros(3) for _ in replicas]
        devices = list(dict.fromkeys(replica.device for replica in replicas))
        self._side_streams = [{device: SideStream(device) for device in devices} for _ in replicas]
        self._downloads = {device: SideStream(device) for device in devices}

    @property
    def master_weights(self) -> dict[str, Tensor]:
        return {name: each for shard in self._shards for name, each in shard.masters.items()}

    @property
    def whole_step(self) -> int | None:
        """How many updates the state holds, unless one is half done."""
        with self._changed:
            return None if self._updating or self._is_torn else self._steps

    def snapshot(self) -> dict[str, HostTensor]:
        """Copy the weights and moments to the host, beside other work but between two updates."""
        state, arrivals = {}, []
        for shard in self._shards:
            for name, master in shard.masters.items():
                own = shard.optimizers[name].state[master]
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
        for shard in self._shards:
            for name, master in shard.masters.items():
                kinds = [kind for kind in _MOMENTS if f"{kind}/{name}" in state]
                own = {kind: state[f"{kind}/{name}"].to(master, copy=True) for kind in kinds}
                shard.optimizers[name].state[master] = {"step": master.new_full((), steps), **own}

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
        self._summed.wait()  # every replica has queued its whole backward pass
        start = self._add_others_gradients(rank)
        if self._processes.launch.size > 1:
            self._add_other_processes(rank)
        self._partial_sums[rank] = shard.partial_sums()

        self._ready_to_update.wait()  # later work follows every reader of the gradients
        try:
            figures = shard.update(self._partial_sums, learning_rate).to("cpu", non_blocking=True)
            self._updated[rank] = own.note_all_written()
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
        shard = filter(self._shards[rank].masters.__contains__, own.written if others else ())
        with self._on_side_streams(rank):
            for written, group in itertools.groupby(shard, own.written.__getitem__):
                names = list(group)
                written.wait(own.device)
                for other in others:
                    for event in {other.written[name] for name in names}:
                        event.wait(own.device)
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
        with self._on_side_streams(rank):
            for updated in self._updated:
                updated.wait(own.device)
            for names in own.in_groups(foreign):  # backward wrote them last to first
                for owner in {self._owners[name] for name in names}:
                    part = [name for name in names if self._owners[name] == owner]
                    ours: list[Tensor] = [own.weights[name] for name in part]
                    theirs = self._replicas[owner].weights
                    torch._foreach_copy_(ours, [theirs[name] for name in part])
                own.arrivals.update(dict.fromkeys(names, Event(own.device)))

    @contextlib.contextmanager
    def _on_side_streams(self, rank: int) -> Iterator[None]:
        """Make every device's side stream current: torch copies on the source's, and syncs both."""
        with contextlib.ExitStack() as current:
            for stream in self._side_streams[rank].values():
                current.enter_context(stream.current())
            yield
