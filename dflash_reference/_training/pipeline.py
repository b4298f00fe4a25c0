"""Wires target threads, the queue and drafter threads together."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .._devices import on_device
from .._metrics import StepMetrics
from .._model.drafter import FrozenEnds, initial_weights
from .._model.loss import Scorer
from .._runtime.channel import Channel, Closed
from .._runtime.compiling import compiler_settings
from .._runtime.processes import Processes
from .._runtime.pulse import beat
from .._runtime.threads import Crew
from .._runtime.trace import Trace
from .._target import Target
from .compiled import StepFunctions
from .drafter_worker import DrafterWorker, Report
from .meter import Meter
from .optimizer import ShardedOptimizer, weights_in
from .packing import Indices, Packer
from .plan import Plan
from .replica import Replica
from .taps import TapReader, make_fuser
from .target_worker import Delivery, TargetWorker, choose_kept

_log = logging.getLogger(__name__)


class Pipeline:
    """Which thread handles which sample follows from the schedule, never from who is free."""

    def __init__(
        self,
        plan: Plan,
        targets: dict[torch.device, Target],
        state: Mapping[str, Tensor] | None = None,
        processes: Processes | None = None,
        first_weights: dict[str, Tensor] | None = None,
    ) -> None:
        """`state` is a checkpoint's, and `first_weights` are a warm start's."""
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
        weights = weights_in(state) if state else first_weights
        weights = weights or initial_weights(plan.drafter, config.seed)
        self._replicas = _make_replicas(plan, weights, ends)
        self.optimizer = ShardedOptimizer(self._replicas, weights, processes)
        if state:
            self.optimizer.restore_moments(state, plan.steps.start)
        packer = Packer(
            plan.shapes,
            plan.drafter.block_size,
            plan.loss_decay,
            None if soft else head_row_of_token,
        )
        self._meter: Meter | None = None
        self.drafter_workers = [
            DrafterWorker(plan, rank, replica, packer, self.optimizer)
            for rank, replica in enumerate(self._replicas)
        ]

    def frozen_ends(self, target: Target) -> FrozenEnds:
        """With the whole head, on the first drafter's device."""
        if self._plan.config.vocabulary == "full":
            return self._replicas[0].scorer.ends
        return target.ends.to(self._replicas[0].device, self._plan.drafter_dtype)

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
        """Train, calling `on_step` in this thread. Return the master weights.

        The next step's forward and backward run beside `on_step`, and its update waits for it. So
        `on_step` may read the optimizer, and no update follows a step that was not finite.
        """
        plan, steps, ranks = self._plan, self._plan.steps, len(self.drafter_workers)
        queue: Channel[Delivery] = Channel(plan.queue_bytes, plan.positions_left())
        reports: Channel[Report] = Channel()
        permits: Channel[None] = Channel()
        trace = Trace(trace_path, steps, ranks)
        self._meter = meter = Meter(plan, reports, queue)

        def wake_all() -> None:
            for wake in (
                queue.close,
                reports.close,
                permits.close,
                trace.abort,
                self.optimizer.abort,
            ):
                wake()

        if plan.shapes.fixed and steps:
            _log.info("Compiling every shape before the first step. A later start reuses the work.")
        with self.settings(), contextlib.closing(trace), Crew(wake_all) as crew:
            for rank, target in enumerate(self.target_workers):
                crew.start(f"target-{rank}", functools.partial(target.run, queue, trace))
            for rank, drafter in enumerate(self.drafter_workers):
                work = functools.partial(drafter.run, queue, reports, permits, trace)
                crew.start(f"drafter-{rank}", work)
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
    seen = plan.samples.answer_tokens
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
