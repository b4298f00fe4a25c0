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
from .._concurrency.barrier import Barrier
from .._concurrency.compiling import compiler_settings
from .._concurrency.ordered_queue import Closed, OrderedQueue
from .._concurrency.processes import Processes
from .._concurrency.profiler import Profiler
from .._concurrency.threads import ThreadGroup
from .._drafters.architectures import ARCHITECTURES, new_weights
from .._drafters.backbone import EmbedAndHead
from .._drafters.cross_entropy import LinearCrossEntropy
from .._drafters.objective import Objective
from .._target.model import Target
from .graphed_replica import make_replica
from .meter import StepMeter
from .optimizer import ShardedOptimizer, weights_in
from .packing import Packer
from .plan import Plan
from .replica import Replica, StepFunctions
from .sources import HiddenStateSource, QueueItem
from .workers import DrafterWorker, StepResult, TargetWorker

_log = logging.getLogger(__name__)

_HEAD_ROW_MULTIPLE = 128


class Pipeline:
    """Runs the worker threads. The schedule, never timing, decides which one handles a sample."""

    def __init__(
        self,
        plan: Plan,
        sources: Sequence[HiddenStateSource],
        frozen: EmbedAndHead,
        state: Mapping[str, Tensor] | None = None,
        processes: Processes | None = None,
        first_weights: dict[str, Tensor] | None = None,
    ) -> None:
        """Start from a checkpoint's `state`, a warm start's `first_weights`, or else the seed."""
        self._plan, self._frozen, config = plan, frozen, plan.config
        self.target_workers = [TargetWorker(plan, *ranked) for ranked in enumerate(sources)]
        head, head_row_of_token = frozen, np.arange(plan.drafter.vocab_size)
        if config.vocabulary == "seen":  # the loss uses only the answers' rows of the head
            seen = plan.samples.answer_tokens.copy()
            if plan.drafter_on_gpu:  # whose matmuls are slow at odd sizes
                seen[np.flatnonzero(~seen)[: -seen.sum() % _HEAD_ROW_MULTIPLE]] = True
            head = frozen.with_head_rows(torch.from_numpy(np.flatnonzero(seen)))
            head_row_of_token = seen.cumsum() - 1
        make_objective = ARCHITECTURES[plan.drafter.architecture].objective
        label_rows = None if config.labels == "target" else head_row_of_token
        objective = make_objective(plan.drafter, plan.position_weights, label_rows)
        weights = weights_in(state) if state else first_weights
        weights = weights or new_weights(plan.drafter, config.seed, frozen.head)
        self._replicas = _make_replicas(plan, weights, objective, head)
        self.optimizer = ShardedOptimizer(
            self._replicas,
            weights,
            processes,
            config.weight_decay or 0.0,
            config.optimizer == "muon",
            plan.cuda_graphs,
        )
        if state:
            self.optimizer.restore_moments(state, plan.steps.start)
        packer = Packer(plan.buckets, objective)
        self._meter: StepMeter | None = None
        self.drafter_workers = [
            DrafterWorker(plan, rank, replica, packer, self.optimizer)
            for rank, replica in enumerate(self._replicas)
        ]

    def embed_and_head(self) -> EmbedAndHead:
        """Return the embedding and the whole head, on the first drafter's device."""
        if self._plan.config.vocabulary == "full":
            return self._replicas[0].cross_entropy.frozen
        return self._frozen.to(self._replicas[0].device, self._plan.drafter_dtype)

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        """Apply the compiler settings that the workers need, and share the cores among them."""
        threads = len(self.target_workers) + len(self.drafter_workers)
        compiles = self._plan.buckets.static or self._plan.compile_target
        compiler = compiler_settings(threads) if compiles else contextlib.nullcontext()
        # Each thread has its own pool for CPU kernels, and together they must not exceed the cores.
        cores = torch.get_num_threads()
        if self._plan.config.hidden_states:  # the target threads mostly wait
            threads = 1 + len(self.drafter_workers)
        with compiler, contextlib.ExitStack() as undo:
            undo.callback(torch.set_num_threads, cores)
            torch.set_num_threads(max(cores // threads, 1))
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
        results: OrderedQueue[StepResult] = OrderedQueue()
        permits: OrderedQueue[None] = OrderedQueue()
        # Until torch 2.12, a capture breaks the random draws that another thread's compile makes.
        warm = Barrier(len(self.target_workers) + ranks if plan.cuda_graphs else 1)
        trace = Profiler(trace_path, steps, ranks)
        self._meter = meter = StepMeter(plan, results, queue)

        def wake_all() -> None:
            for each in (queue, results, permits, warm):
                each.close()
            trace.abort()
            self.optimizer.abort()

        if plan.buckets.static and steps:
            _log.info("Compiling every shape before the first step. A later start reuses the work.")
        with self.settings(), contextlib.closing(trace), ThreadGroup(wake_all) as threads:
            for rank, target in enumerate(self.target_workers):
                threads.start(f"target-{rank}", functools.partial(target.run, queue, warm, trace))
            for rank, drafter in enumerate(self.drafter_workers):
                work = functools.partial(drafter.run, queue, results, permits, warm, trace)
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
        """Return the last finished step's metrics, which a failure may have kept from `on_step`."""
        if self._meter is None:
            return None
        with contextlib.suppress(Closed, FloatingPointError):
            self._meter.read_step()
        return self._meter.latest


def load_targets(plan: Plan) -> dict[torch.device, Target]:
    """Load the target on each device, one after another, since loading changes globals."""
    targets = {}
    for device, placement in plan.placements.items():
        # Kernels are tuned on their first call, so that should be of a real length.
        with on_device(device):
            targets[device] = Target.load(plan.target, placement, plan.longest_sample)
    return targets


def _make_replicas(
    plan: Plan, weights: dict[str, Tensor], objective: Objective, frozen: EmbedAndHead
) -> list[Replica]:
    config = plan.config
    functions = StepFunctions(
        compiled=plan.compile_layers,
        on_gpu=plan.drafter_on_gpu,
        checkpointing=config.checkpointing,
        cuda_graphs=plan.cuda_graphs,
    )
    fp8_head, fp8_layers = plan.fp8 != "off", plan.fp8 == "all"
    heads = {
        each: LinearCrossEntropy(
            frozen.to(each, plan.drafter_dtype), fp8_head, functions.softmax, functions.overlap
        )
        for each in set(plan.drafter_devices)
    }
    return [
        make_replica(
            plan.drafter, weights, objective, heads[each], functions, plan.buckets, fp8_layers
        )
        for each in plan.drafter_devices
    ]
