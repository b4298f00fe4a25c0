"""Wires target threads, the queue and drafter threads together."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .._data.tokenize import token_mask
from .._metrics import StepMetrics
from .._model.drafter import FrozenEnds, initial_weights
from .._model.loss import Scorer
from .._runtime.channel import Channel
from .._runtime.compiling import compiler_settings
from .._runtime.threads import Crew
from .._runtime.trace import Trace
from .._target import Target
from .balance import Balance
from .compiled import StepFunctions
from .drafter_worker import DrafterWorker, Report
from .optimizer import ShardedOptimizer
from .packing import Indices, Packer
from .plan import Plan
from .replica import Replica
from .taps import TapReader, make_fuser
from .target_worker import Delivery, TargetWorker, choose_kept

_log = logging.getLogger(__name__)


class Pipeline:
    """Which thread handles which sample follows from the schedule, never from who is free."""

    def __init__(self, plan: Plan, targets: dict[torch.device, Target]) -> None:
        self._plan, config = plan, plan.config
        self._compiles_target = (
            plan.target_devices[0].type == "cuda" and config.compile is not False
        )
        fuse, kept = make_fuser() if self._compiles_target else None, choose_kept(plan)
        taps, soft = plan.drafter.target_layer_ids, config.labels == "target"
        readers = [TapReader(targets[device], taps, soft, fuse) for device in plan.target_devices]
        if shortcoming := readers[0].shortcoming:
            _log.warning("The target is slow: %s. --keep-gib spares it later epochs.", shortcoming)
        self.target_workers = [TargetWorker(plan, *ranked, kept) for ranked in enumerate(readers)]

        ends, head_row_of_token = _training_head(plan, targets[plan.target_devices[0]].ends)
        weights = initial_weights(plan.drafter, config.seed)
        self._replicas = _make_replicas(plan, weights, ends)
        self._optimizer = ShardedOptimizer(self._replicas, weights)
        packer = Packer(
            plan.shapes,
            plan.drafter.block_size,
            plan.loss_decay,
            None if soft else head_row_of_token,
        )
        self.drafter_workers = [
            DrafterWorker(plan, rank, replica, packer, self._optimizer)
            for rank, replica in enumerate(self._replicas)
        ]

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        """What the workers need around them."""
        threads = len(self.target_workers) + len(self.drafter_workers)
        compiles = self._plan.shapes.fixed or self._compiles_target
        compiler = compiler_settings(threads) if compiles else contextlib.nullcontext()
        with compiler, _share_cores(threads):
            yield

    def run(
        self, on_step: Callable[[StepMetrics], None], trace_path: Path | None = None
    ) -> dict[str, Tensor]:
        """Train, calling `on_step` in this thread. Return the master weights."""
        plan, steps = self._plan, self._plan.schedule.steps
        queue: Channel[Delivery] = Channel(plan.queue_bytes)
        reports: Channel[Report] = Channel()
        trace = Trace(trace_path, steps, len(self.drafter_workers))

        def wake_all() -> None:
            for wake in (queue.close, reports.close, trace.abort, self._optimizer.abort):
                wake()

        if plan.shapes.fixed and steps:
            _log.info("Compiling every shape before the first step. A later start reuses the work.")
        with self.settings(), contextlib.closing(trace), Crew(wake_all) as crew:
            for rank, target in enumerate(self.target_workers):
                crew.start(f"target-{rank}", functools.partial(target.run, queue, trace))
            for rank, drafter in enumerate(self.drafter_workers):
                crew.start(f"drafter-{rank}", functools.partial(drafter.run, queue, reports, trace))
            trace.after_steps(0, is_end=False)
            for metrics in self._metrics(reports, queue):
                on_step(metrics)
                trace.after_steps(metrics.step, is_end=metrics.step == steps)
        return self._optimizer.master_weights

    def _metrics(self, reports: Channel[Report], queue: Channel[Delivery]) -> Iterator[StepMetrics]:
        """Only this thread waits for results from the devices."""
        plan, schedule, ranks = self._plan, self._plan.schedule, len(self.drafter_workers)
        balance = Balance(plan.target_devices, plan.drafter_devices, schedule.batch_size)
        started, elapsed = time.perf_counter(), 0.0
        for step in range(schedule.steps):
            each = [reports.take(step * ranks + rank) for rank in range(ranks)]
            loss, norm = each[0].update.loss_and_gradient_norm()
            seconds = each[0].whole.seconds()
            elapsed = elapsed + seconds if step else time.perf_counter() - started
            tokens = sum(len(plan.sample_at(position)) for position in schedule.positions(step))
            yield StepMetrics(
                step=step + 1,
                total_steps=schedule.steps,
                loss=loss,
                gradient_norm=norm,
                learning_rate=each[0].update.learning_rate,
                tokens=tokens,
                tokens_per_second=tokens / seconds,
                queue_fill=queue.fill,
                elapsed_seconds=elapsed,
                **balance.add_step(
                    tokens,
                    seconds,
                    sum(span.seconds() for report in each for span in report.target_work),
                    [sum(span.seconds() for span in report.work) for report in each],
                ),
            )


def load_targets(plan: Plan) -> dict[torch.device, Target]:
    """One copy of the weights for each device. Loading changes globals, so it is done in turn."""
    targets = {}
    for device in dict.fromkeys(plan.target_devices):
        # Kernels are tuned on their first call, so that should be of a real length.
        with torch.cuda.device(device if device.type == "cuda" else -1):
            targets[device] = plan.target.load(device, plan.target_dtype, plan.longest_sample)
    return targets


def _make_replicas(plan: Plan, weights: dict[str, Tensor], ends: FrozenEnds) -> list[Replica]:
    config = plan.config
    functions = StepFunctions(
        compiled=plan.compile_layers,
        on_gpu=plan.drafter_devices[0].type == "cuda",
        checkpointing=config.checkpointing,
        cuda_graphs=config.cuda_graphs,
    )
    scorers = {
        device: Scorer(ends.to(device, plan.drafter_dtype), config.fp8 != "off", functions.sweep)
        for device in set(plan.drafter_devices)
    }
    return [
        Replica(plan.drafter, weights, scorers[device], functions, plan.shapes, config.fp8 == "all")
        for device in plan.drafter_devices
    ]


def _training_head(plan: Plan, ends: FrozenEnds) -> tuple[FrozenEnds, Indices]:
    """The head that the loss uses, and each token's row in it."""
    if plan.config.vocabulary == "full":
        return ends, np.arange(plan.drafter.vocab_size)
    seen = token_mask(plan.samples, plan.drafter.vocab_size, answers_only=True)
    return ends.with_head_rows(torch.from_numpy(np.flatnonzero(seen))), seen.cumsum() - 1


@contextlib.contextmanager
def _share_cores(threads: int) -> Iterator[None]:
    """Each thread gets its own pool for CPU kernels, so together they must not exceed the cores."""
    before = torch.get_num_threads()
    torch.set_num_threads(max(before // threads, 1))
    try:
        yield
    finally:
        torch.set_num_threads(before)
