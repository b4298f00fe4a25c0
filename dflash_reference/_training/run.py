"""One start of a run: set up or resume, train, and leave the folder in order however it ends."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from .._base.copies import check_copies
from .._base.devices import dtype_name, has_own_gpus
from .._base.errors import InputError, one_line
from .._base.metrics import Decoded, StepMetrics
from .._concurrency.compiling import require_patches
from .._concurrency.processes import PeerLost, Processes
from .._concurrency.signals import Signals
from .._concurrency.watchdog import Stalled, Watchdog
from .._data.mixing import describe_datasets
from .._data.sources import Source
from .._formats.checkpoint import Record
from .._formats.engines import log_engines
from .._formats.history import Score
from .._formats.saving import save_drafter
from .._settings.config_file import write_config_file
from .._settings.training import TrainConfig
from .._target.fingerprint import fingerprint_files
from .._target.info import TargetInfo
from . import resume
from .best import BestDrafter
from .checkpoints import THREAD_NAME, Checkpointer, Checkpoints
from .dashboards import check_wandb, uses_tensorboard
from .folder import RunFolder
from .logs import Logs
from .pipeline import Pipeline
from .plan import Plan, choose_hardware, make_plan
from .providers import LoadedTarget, Provider
from .remedies import remedy_for
from .sources import OpenSources
from .stored_states import StoredStates
from .tokens import tokenize_to_store
from .validation import Validator, training_prompts, validation_prompts
from .warm_start import origin_of

_log = logging.getLogger(__name__)


class TrainingRun:
    """Trains in every process. All hold the same state: the leader validates, logs and saves."""

    def __init__(
        self, config: TrainConfig, processes: Processes, open_sources: OpenSources
    ) -> None:
        self._config, self._processes, self._open_sources = config, processes, open_sources
        self._is_leader = processes.launch.is_leader
        self.folder = RunFolder(config.out)
        self._checkpoints = Checkpoints(self.folder.checkpoints)
        self._validator: Validator | None = None
        self._best: BestDrafter | None = None
        self._logs: Logs | None = None

    def train(
        self, data: Source, held_out: Source | None, on_step: Callable[[StepMetrics], None] | None
    ) -> None:
        try:
            with contextlib.ExitStack() as stack:
                self._set_up(self.make_plan(data, held_out), stack)
                if self._is_leader:
                    self._open_folder()
                self._train(on_step)
        except BaseException as error:
            self._explain(error)
            raise
        finally:
            if self._logs:
                self._logs.close()

    def make_plan(self, data: Source, held_out: Source | None) -> Plan:
        """Check all that needs no weights, the cheapest first, without changing the folder."""
        config, processes = self._config, self._processes
        tensorboard = self._is_leader and uses_tensorboard(config.tensorboard)
        check_wandb(config)
        record = processes.gather(self._find_checkpoint() if self._is_leader else None)[0]
        if record:
            config = resume.inherit(config, record)
        origin = origin_of(config, record)
        config = origin.config
        info = TargetInfo(config.target, config.trust_remote_code, config.thinking)
        inputs = fingerprint_files(info) | origin.inputs
        if record:
            resume.check_settings(record, config, inputs)

        scratch = self.folder.path if self.folder.path.is_dir() else None
        step = record.step if record else 0
        if origin.shape:
            info.check_fits(origin.shape)
        hardware = choose_hardware(config, info, processes.launch, is_resumed=step > 0)
        self._stored = stored = StoredStates(config) if config.has_stored_states else None
        if stored:
            samples = stored.read_samples(info.config.vocab_size, hardware.max_length, scratch)
        else:
            samples = tokenize_to_store(data, info, hardware.max_length, scratch)
        self.plan = plan = make_plan(config, info, hardware, samples, step, origin.shape)
        if stored:
            stored.require_taps(plan)
        self._resolved = dataclasses.replace(plan.resolved(), tensorboard=tensorboard)
        rows = resume.fingerprint_data(samples.counts, plan.schedule.mix)
        if record:
            resume.check_inputs(record, config, rows)
        for line in describe_datasets(samples.origins.datasets, plan.schedule):
            _log.info("  %s", line)
        self.held_out, self._about = validation_prompts(plan, held_out) if held_out else ([], "")
        _log.info("%s", plan.describe())
        log_engines(plan.drafter, info)
        self._record, self._first_weights, self._inputs = record, origin.weights, inputs | rows
        return plan

    def _set_up(self, plan: Plan, stack: contextlib.ExitStack) -> None:
        """Load the target and the checkpoint, still without changing the folder."""
        config, processes, record = plan.config, self._processes, self._record
        if plan.buckets.static:  # then at least flex_attention is compiled
            require_patches(on_gpu=plan.drafter_on_gpu, cuda_graphs=plan.cuda_graphs)
        check_copies(plan.device_pairs())
        self._provider = provider = self._load_provider()
        stack.enter_context(provider.opened())
        weights = provider.fingerprint
        if record:
            resume.check_inputs(record, config, weights)
        inputs, settings = self._inputs | weights, resume.lasting_settings(self._resolved)
        # Muon's rounding follows how a shard is stacked, so the weights would drift apart.
        shards = len(plan.drafter_devices) if config.optimizer == "muon" else None
        threads = {"the number of drafter threads, under Muon": shards}
        resume.check_processes_agree(processes.gather(settings | inputs | threads))
        self._start = self._logged = Record(
            step=plan.steps.start,
            elapsed_seconds=record.elapsed_seconds if record else 0.0,
            settings=settings,
            inputs=inputs,
            drafter=resume.drafter_shape(plan.drafter),
            target=plan.target.name,
            dtype=dtype_name(plan.drafter_dtype),
            score=record.score if record else None,
        )

        processes.use_nccl(plan.drafter_devices[0], has_own_gpus())
        state = self._load_state() if record else None
        sources, frozen = provider.sources(), provider.embed_and_head
        self._pipeline = Pipeline(plan, sources, frozen, state, processes, self._first_weights)
        self._first_weights = None  # which frees their memory
        if self.held_out and plan.schedule.steps:
            _log.info("The target answers %d validation prompts", len(self.held_out))
            self._validator = self._make_validator(self.held_out)
        processes.gather(None)  # so that no watchdog runs while another process is still loading

    def _load_provider(self) -> Provider:
        if self._stored:
            return self._stored.load(self.plan)
        if self._config.hidden_states:
            from .served_states import ServedStates

            return ServedStates(self.plan)
        return LoadedTarget(self.plan, self._open_sources)

    def _make_validator(self, prompts: list[list[int]]) -> Validator:
        answers = self._provider.answers(prompts)
        return Validator(self.plan, answers, self._pipeline.embed_and_head())

    def _find_checkpoint(self) -> Record | None:
        if not self._config.resume:
            return None
        out = self.folder.path
        if record := self._checkpoints.find_newest_whole():
            _log.info("Resuming after step %d, from %s", record.step, self._checkpoints.last_good)
        elif self.folder.drafter.exists() and self.folder.has_metrics:
            raise InputError(
                f"{out} holds a finished run, and no whole checkpoint to continue it from: "
                "choose another --out"
            )
        else:
            _log.warning("%s has no whole checkpoint, so the run starts at step 1.", out)
        return record

    def _load_state(self) -> dict[str, Tensor]:
        """Load on the leader and broadcast, so that the machines need no disk in common."""
        state = self._checkpoints.load_state() if self._is_leader else {}
        shapes = self._processes.gather({name: tensor.shape for name, tensor in state.items()})[0]
        state = state or {name: torch.empty(shape) for name, shape in shapes.items()}
        for name in shapes:
            self._processes.copy_from_leader(state[name])
        return state

    def _open_folder(self) -> None:
        self._checkpoints.tidy(self.folder.metrics)
        if self._start.step:
            resume.report_other_changes(self.folder.config, self._resolved)
        write_config_file(self.folder.config, self._resolved)
        self._logs = Logs(self.folder, self._start.step, self._resolved)

    def _train(self, on_step: Callable[[StepMetrics], None] | None) -> None:
        self._checkpointer = Checkpointer(self._checkpoints, self._resolved, self._start.step)
        watchdog = Watchdog(self._resolved.stall_seconds)
        signals = Signals(watchdog.heartbeat)

        def after_step(metrics: StepMetrics) -> None:
            metrics = self._log_step(metrics, self._validate(metrics.step))
            self._checkpointer.check()
            if self._checkpointer.is_due(metrics.step):
                self._save()
            if on_step:
                with watchdog.paused():
                    on_step(metrics)

        with signals.caught():
            with watchdog:
                self._take_steps(after_step, signals)
                if self._is_leader:
                    self._export()
            with contextlib.suppress(PeerLost):  # the work is done
                self._processes.finish()

    def _take_steps(self, after_step: Callable[[StepMetrics], None], signals: Signals) -> None:
        try:
            if self._validator:
                self._best = BestDrafter(self.folder.best, self._validator)
                self._catch_up()
            trace = self.folder.trace if self._config.profile and self._is_leader else None
            self._pipeline.run(after_step, trace)
        except BaseException as error:
            signals.stop_raising()
            is_disk_stuck = isinstance(error, Stalled) and THREAD_NAME in error.threads
            if signals.is_urgent or is_disk_stuck:
                self._checkpointer.abandon()
            else:
                self._rescue(error)
            raise
        signals.stop_raising()
        self._save_last()

    def _catch_up(self) -> None:
        """Validate the step that the run resumes from, if the last start stopped before that."""
        lacks_row = self._logs and self._logs.lacks_acceptance
        if self._start.step and (lacks_row or not self._start.score):
            score = self._validate(self._start.step)
            self._logged = dataclasses.replace(self._start, score=score or self._start.score)
            if self._logs and lacks_row and score:
                self._logs.add_acceptance(score.acceptance_length)

    def _export(self) -> None:
        if self.plan.steps and self.folder.drafter.exists():  # its report would be taken for ours
            with contextlib.suppress(OSError):
                self.folder.report.unlink()
        self._save_drafter(self._logged, self.folder.drafter)

    def _save_drafter(self, record: Record, folder: Path) -> None:
        plan, weights = self.plan, self._pipeline.optimizer.master_weights
        dtype, thinking = plan.drafter_dtype, plan.config.thinking
        save_drafter(folder, plan.drafter, weights, plan.target, dtype, thinking, record.history)

    def decode(self) -> Decoded:
        """Measure the final drafter on the held-out prompts, or else on a few training prompts."""
        prompts = self.held_out or training_prompts(self.plan)
        about = "held-out prompts" if self.held_out else "prompts from the training data"
        if (validator := self._validator) is None:
            with self._provider.opened():
                validator = self._make_validator(prompts)
        return validator.decode(self._pipeline.optimizer.master_weights, about)

    def _validate(self, step: int) -> Score | None:
        """Measure the drafter if that is due, and keep it if it is the best."""
        if not (self._validator and self._best and self._validator.is_due(step)):
            return None
        weights = self._pipeline.optimizer.master_weights
        score = self._validator.score(weights, self._about)
        length = score.acceptance_length
        _log.info("Step %d: acceptance length %.2f on held-out prompts", step, length)
        record = dataclasses.replace(self._start, step=step, score=score)
        self._best.offer(length, weights, functools.partial(self._save_drafter, record))
        return score

    def _log_step(self, metrics: StepMetrics, score: Score | None = None) -> StepMetrics:
        elapsed = self._start.elapsed_seconds + metrics.elapsed_seconds
        length = score.acceptance_length if score else None
        metrics = dataclasses.replace(metrics, elapsed_seconds=elapsed, acceptance_length=length)
        if self._logs:
            self._logs.add(metrics)
        self._logged = dataclasses.replace(
            self._start, step=metrics.step, elapsed_seconds=elapsed, score=score
        )
        return metrics

    def _save(self) -> None:
        if self._logs:
            self._logs.sync()
            self._checkpointer.start(self._logged, self._pipeline.optimizer.snapshot)

    def _save_last(self) -> None:
        self._checkpointer.finish()
        if self._checkpointer.saved_step < self._logged.step == self._pipeline.optimizer.whole_step:
            if self._is_leader:
                _log.info("Saving step %d", self._logged.step)
            self._save()
            self._checkpointer.finish()

    def _rescue(self, error: BaseException) -> None:
        """Save the last finished step, unless the fault has touched the weights."""
        try:
            self._checkpointer.finish()
            latest = self._pipeline.latest_metrics()
            if latest and latest.step > self._logged.step:
                self._log_step(latest)
            self._save_last()
        except Exception as second:
            error.add_note(f"The last step could not be saved: {one_line(second)}")

    def _explain(self, error: BaseException) -> None:
        if isinstance(error, InputError):
            return
        if remedy := remedy_for(error):
            error.add_note(remedy)
        if folder := self._checkpoints.last_good:
            error.add_note(f"The last good checkpoint is {folder}: continue with --resume.")
        elif self._is_leader:
            error.add_note("There is no checkpoint yet: --resume starts the run again.")
        else:
            error.add_note("Process 0 names the last good checkpoint.")
