"""Wires target threads, the queue and drafter threads together."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .._base.devices import on_device
from .._base.heartbeat import beat
from .._base.metrics import StepMetrics
from .._concurrency.compiling import compiler_settings
from .._concurrency.ordered_queue import Closed, OrderedQueue
from .._concurrency.processes import Processes
from .._concurrency.profiler import Profiler
from .._concurrency.threads import ThreadGroup
from .._drafters.architectures import ARCHITECTURES, initial_weights
from .._drafters.backbone import EmbedAndHead
from .._drafters.cross_entropy import LinearCrossEntropy
from .._drafters.objective import Indices, Objective
from .._target.model import Target
from .._target.placement import Placement
from .meter import StepMeter
from .optimizer import ShardedOptimizer, weights_in
from .packing import Packer
from .plan import Plan
from .replica import Replica, StepFunctions
from .sources import HiddenStateSource, QueueItem
from .workers import DrafterWorker, StepResult, TargetWorker

_log = logging.getLogger(__name__)


class Pipeline:
    """Which thread handles which sample follows from the schedule, never from who is free."""

    def __init__(
        self,
        plan: Plan,
        sources: Sequence[HiddenStateSource],
        frozen: EmbedAndHead,
        state: Mapping[str, Tensor] | None = None,
        processes: Processes | None = None,
        first_weights: dict[str, Tensor] | None = None,
    ) -> None:
        """`state` is a checkpoint's, and `first_weights` are a warm start's."""
        self._plan, config = plan, plan.config
        self.target_workers = [TargetWorker(plan, *ranked) for ranked in enumerate(sources)]
        self._frozen = frozen
        head, head_row_of_token = _training_head(plan, frozen)
        objective = ARCHITECTURES[plan.drafter.architecture].objective(
            plan.drafter,
            plan.position_weights,
            None if config.labels == "target" else head_row_of_token,
        )
        weights = weights_in(state) if state else first_weights
        weights = weights or initial_weights(plan.drafter, config.seed)
        self._replicas = _make_replicas(plan, weights, objective, head)
        self.optimizer = ShardedOptimizer(self._replicas, weights, processes)
        if state:
            self.optimizer.restore_moments(state, plan.steps.start)
        packer = Packer(plan.buckets, objective)
        self._meter: StepMeter | None = None
        self.drafter_workers = [
            DrafterWorker(plan, rank, replica, packer, self.optimizer)
            for rank, replica in enumerate(self._replicas)
        ]

    def embed_and_head(self) -> EmbedAndHead:
        """With the whole head, on the first drafter's device."""
        if self._plan.config.vocabulary == "full":
            return self._replicas[0].cross_entropy.frozen
        return self._frozen.to(self._replicas[0].device, self._plan.drafter_dtype)

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        """What the workers need around them."""
        threads = len(self.target_workers) + len(self.drafter_workers)
        compiles = self._plan.buckets.static or self._plan.compile_target
        compiler = compiler_settings(threads) if compiles else contextlib.nullcontext()
        with compiler, _share_cores(threads):
            yield

    def run(
        self, on_step: Callable[[StepMetrics], None], trace_path: Path | None = None
    ) -> dict[str, Tensor]:
        """Train, calling `on_step` in this thread. Return the master weights.

        The next step's forward and backward run beside `on_step`, and its update waits for it. So
        `on_step` may read the optimizer, and no update follows a step that was not finite.
        """
        plan, steps, ranks = self._plan, self._plan.steps, len(self.drafter_workers)
        queue: OrderedQueue[QueueItem] = OrderedQueue(plan.queue_bytes, plan.positions_left())
        reports: OrderedQueue[StepResult] = OrderedQueue()
        permits: OrderedQueue[None] = OrderedQueue()
        trace = Profiler(trace_path, steps, ranks)
        self._meter = meter = StepMeter(plan, reports, queue)

        def wake_all() -> None:
            for wake in (
                queue.close,
                reports.close,
                permits.close,
                trace.abort,
                self.optimizer.abort,
            ):
                wake()

        if plan.buckets.static and steps:
            _log.info("Compiling every shape before the first step. A later start reuses the work.")
        with self.settings(), contextlib.closing(trace), ThreadGroup(wake_all) as threads:
            for rank, target in enumerate(self.target_workers):
                threads.start(f"target-{rank}", functools.partial(target.run, queue, trace))
            for rank, drafter in enumerate(self.drafter_workers):
                work = functools.partial(drafter.run, queue, reports, permits, trace)
                threads.start(f"drafter-{rank}", work)
            try:
                trace.after_steps(steps.start, is_end=False)
                for step in steps:
                    beat()
                    for rank in range(ranks):
                        permits.put(step * ranks + rank, None)
                    on_step(meter.read_step())
                    trace.after_steps(step + 1, is_end=step + 1 == steps.stop)
            except BaseException:
                wake_all()
                self.optimizer.await_update()
                raise
        return self.optimizer.master_weights

    def latest_metrics(self) -> StepMetrics | None:
        """After a failure. The last step may have ended too late for `on_step`."""
        if self._meter is None:
            return None
        with contextlib.suppress(Closed, FloatingPointError):
            self._meter.read_step()
        return self._meter.latest


def load_targets(plan: Plan) -> dict[torch.device, Target]:
    """One copy of the weights for each device. Loading changes globals, so it is done in turn."""
    targets = {}
    for device in dict.fromkeys(plan.target_devices):
        # Kernels are tuned on their first call, so that should be of a real length.
        with on_device(device):
            targets[device] = Target.load(
                plan.target, Placement(device, plan.target_dtype), plan.longest_sample
            )
    return targets


def _make_replicas(
    plan: Plan, weights: dict[str, Tensor], objective: Objective, frozen: EmbedAndHead
) -> list[Replica]:
    config = plan.config
    functions = StepFunctions(
        compiled=plan.compile_layers,
        on_gpu=plan.drafter_devices[0].type == "cuda",
        checkpointing=config.checkpointing,
        cuda_graphs=config.cuda_graphs,
    )
    cross_entropies = {
        device: LinearCrossEntropy(
            frozen.to(device, plan.drafter_dtype), config.fp8 != "off", functions.softmax
        )
        for device in set(plan.drafter_devices)
    }
    return [
        Replica(
            plan.drafter,
            weights,
            objective,
            cross_entropies[device],
            functions,
            plan.buckets,
            config.fp8 == "all",
        )
        for device in plan.drafter_devices
    ]


def _training_head(plan: Plan, frozen: EmbedAndHead) -> tuple[EmbedAndHead, Indices]:
    """The head that the loss uses, and each token's row in it."""
    if plan.config.vocabulary == "full":
        return frozen, np.arange(plan.drafter.vocab_size)
    seen = plan.samples.answer_tokens
    return frozen.with_head_rows(torch.from_numpy(np.flatnonzero(seen))), seen.cumsum() - 1


@contextlib.contextmanager
def _share_cores(threads: int) -> Iterator[None]:
    """Each thread gets its own pool for CPU kernels, so together they must not exceed the cores."""
    before = torch.get_num_threads()
    torch.set_num_threads(max(before // threads, 1))
    try:
        yield
    finally:
        torch.set_num_threads(before)
