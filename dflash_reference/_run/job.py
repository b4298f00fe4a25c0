"""One start of a run: set up or resume, train, and leave the folder in order however it ends."""

import contextlib
import dataclasses
import logging
import threading
from collections.abc import Callable

import torch
from torch import Tensor

import torch_threadsafe_compile

from .._config import TrainConfig
from .._config_file import write_config_file
from .._data.sources import Source
from .._devices import has_own_gpus
from .._errors import InputError, one_line
from .._export import save_drafter
from .._metrics import StepMetrics
from .._report.of_run import training_prompts, write_run_report
from .._runtime.patches import require_patches
from .._runtime.processes import PeerLost, Processes
from .._runtime.pulse import wait_until
from .._runtime.threads import Crew
from .._runtime.watchdog import Stalled, Watchdog
from .._target import TargetInfo
from .._training.pipeline import Pipeline, load_targets
from .._training.plan import make_plan
from .._training.validation import Validator, validation_prompts
from . import identity
from .checkpoints import Checkpoints, Record
from .faults import Signals, remedy_for
from .folder import RunFolder
from .logs import Logs, uses_tensorboard
from .origin import origin_of
from .saver import THREAD_NAME, Saver

_log = logging.getLogger(__name__)


class Job:
    """Every process trains. The leader alone validates, logs and saves: all hold the same state."""

    def __init__(self, config: TrainConfig, processes: Processes) -> None:
        self._config, self._processes = config, processes
        self._is_leader = processes.launch.is_leader
        self._folder = RunFolder(config.out)
        self._checkpoints = Checkpoints(self._folder.checkpoints)
        self._validator: Validator | None = None
        self._logs: Logs | None = None

    def run(
        self, data: Source, held_out: Source | None, on_step: Callable[[StepMetrics], None] | None
    ) -> None:
        with contextlib.ExitStack() as stack:
            torch_threadsafe_compile.enable()
            stack.callback(torch_threadsafe_compile.disable)
            try:
                self._set_up(data, held_out)
                if self._is_leader:
                    stack.callback(self._open_folder().close)
                self._train(on_step)
            except BaseException as error:
                self._explain(error)
                raise
            if self._is_leader and self._config.report:
                self._report()

    def _set_up(self, data: Source, held_out: Source | None) -> None:
        """Checks come in the order of their cost, and none of them changes the folder."""
        config, processes = self._config, self._processes
        tensorboard = self._is_leader and uses_tensorboard(config.tensorboard)
        record = processes.gather(self._find_checkpoint() if self._is_leader else None)[0]
        if record:
            config = identity.inherit(config, record)
        origin = origin_of(config, record)
        config = origin.config
        info = TargetInfo(config.target, config.trust_remote_code, config.thinking)
        inputs = identity.of_target(info) | origin.inputs
        if record:
            identity.check_settings(record, config, inputs)

        scratch = self._folder.path if self._folder.path.is_dir() else None
        step = record.step if record else 0
        plan = make_plan(config, data, info, processes.launch, step, scratch, origin.shape)
        on_gpu = plan.drafter_devices[0].type == "cuda"
        if plan.compile_layers or on_gpu:  # where flex_attention is compiled either way
            require_patches(on_gpu=on_gpu, cuda_graphs=config.cuda_graphs)
        self._plan, self._resolved = (
            plan,
            dataclasses.replace(plan.resolved(), tensorboard=tensorboard),
        )
        drafter = identity.drafter_shape(plan.drafter)
        rows = identity.of_data(plan.counts)
        if record:
            identity.check_inputs(record, config, rows)
            identity.check_drafter(record, drafter)
        self._held_out = validation_prompts(plan, held_out) if held_out else []
        _log.info("%s", plan.describe())

        targets = load_targets(plan)
        weights = identity.of_weights(targets[plan.target_devices[0]])
        if record:
            identity.check_inputs(record, config, weights)
        inputs, settings = inputs | rows | weights, identity.lasting_settings(self._resolved)
        identity.check_processes_agree(processes.gather(settings | inputs))
        self._start = Record(
            step, record.elapsed_seconds if record else 0.0, settings, inputs, drafter
        )

        processes.use_nccl(plan.drafter_devices[0].type == "cuda" and has_own_gpus())
        state = self._load_state() if record else None
        self._pipeline = Pipeline(plan, targets, state, processes, origin.weights)
        self._target = targets[plan.target_devices[0]]
        if self._held_out and plan.schedule.steps:
            _log.info("The target answers %d validation prompts", len(self._held_out))
            self._validator = self._make_validator(self._held_out)
        processes.gather(None)  # so that no watchdog runs while another process is still loading

    def _make_validator(self, prompts: list[list[int]]) -> Validator:
        ends = self._pipeline.frozen_ends(self._target)
        return Validator(self._plan, self._target, prompts, ends)

    def _find_checkpoint(self) -> Record | None:
        if not self._config.resume:
            return None
        if record := self._checkpoints.find_newest_whole():
            _log.info("Resuming after step %d, from %s", record.step, self._checkpoints.last_good)
        elif self._folder.drafter.exists() and self._folder.has_metrics:
            raise InputError(
                f"{self._folder.path} holds a finished run, and no whole checkpoint to continue it "
                "from: choose another --out"
            )
        else:
            _log.warning(
                "%s has no whole checkpoint, so the run starts at step 1.", self._folder.path
            )
        return record

    def _load_state(self) -> dict[str, Tensor]:
        """The leader sends it, so that the machines need no disk in common."""
        state = self._checkpoints.load_state() if self._is_leader else {}
        shapes = self._processes.gather({name: tensor.shape for name, tensor in state.items()})[0]
        state = state or {name: torch.empty(shape) for name, shape in shapes.items()}
        for name in shapes:
            self._processes.copy_from_leader(state[name])
        return state

    def _open_folder(self) -> Logs:
        self._checkpoints.tidy(self._folder.metrics)
        if self._start.step:
            identity.report_other_changes(self._folder.config, self._resolved)
        write_config_file(self._folder.config, self._resolved)
        self._logs = Logs(self._folder, self._start.step, bool(self._resolved.tensorboard))
        return self._logs

    def _train(self, on_step: Callable[[StepMetrics], None] | None) -> None:
        config = self._resolved
        self._logged = self._start
        self._saver = Saver(self._checkpoints, config, self._start.step)
        watchdog = Watchdog(config.stall_seconds)
        signals = Signals(watchdog.pulse)

        def after_step(metrics: StepMetrics) -> None:
            length = self._validate(metrics.step)
            metrics = self._log_step(dataclasses.replace(metrics, acceptance_length=length))
            self._saver.check()
            if self._saver.is_due(metrics.step):
                self._save()
            if on_step:
                with watchdog.paused():
                    on_step(metrics)

        with signals.caught():
            with watchdog:
                self._export(self._take_steps(after_step, signals))
            with contextlib.suppress(PeerLost):  # the work is done
                self._processes.finish()

    def _take_steps(
        self, after_step: Callable[[StepMetrics], None], signals: Signals
    ) -> dict[str, Tensor]:
        try:
            if self._logs and self._logs.lacks_acceptance:  # the last start stopped before it
                self._logs.add_acceptance(self._validate(self._start.step))
            trace = self._folder.trace if self._config.profile and self._is_leader else None
            weights = self._pipeline.run(after_step, trace)
        except BaseException as error:
            signals.stop_raising()
            is_disk_stuck = isinstance(error, Stalled) and THREAD_NAME in error.threads
            if signals.is_urgent or is_disk_stuck:
                self._saver.abandon()
            else:
                self._rescue(error)
            raise
        signals.stop_raising()
        self._save_last()
        return weights

    def _export(self, weights: dict[str, Tensor]) -> None:
        if self._is_leader:
            plan = self._plan
            if plan.steps and self._folder.drafter.exists():  # its report would be taken for ours
                with contextlib.suppress(OSError):
                    self._folder.report.unlink()
            target, thinking = plan.target.name, plan.config.thinking
            save_drafter(
                self._folder.drafter, plan.drafter, weights, target, plan.drafter_dtype, thinking
            )

    def _report(self) -> None:
        """The run is done and its other processes have left, so no failure here may undo it.

        The work has a thread of its own, which can be left behind if it stalls.
        """
        folder, ended = self._folder, threading.Event()
        watchdog = Watchdog(self._config.stall_seconds)
        remedy = (
            f"The drafter in {folder.drafter} is whole, and `dflash-reference eval --report FILE` "
            "makes a report of it."
        )

        def write() -> None:
            self._write_report()
            ended.set()

        _log.info("Making the report")
        try:
            with Signals(watchdog.pulse).caught(), watchdog, Crew(ended.set) as crew:
                crew.start("report", write)
                wait_until(ended.wait)
        except Exception as error:
            _log.warning("No report was made: %s. %s", one_line(error).rstrip("."), remedy)
        except BaseException as error:
            error.add_note(remedy)
            raise
        else:
            _log.info("The report is in %s", folder.report)

    def _write_report(self) -> None:
        prompts = self._held_out or training_prompts(self._plan)
        about = "held-out prompts" if self._held_out else "prompts from the training data"
        validator = self._validator or self._make_validator(prompts)
        trial = validator.trial(self._pipeline.optimizer.master_weights, about)
        write_run_report(self._folder, self._plan, trial, is_held_out=bool(self._held_out))

    def _validate(self, step: int) -> float | None:
        if not (self._validator and self._validator.is_due(step)):
            return None
        length = self._validator.acceptance_length(self._pipeline.optimizer.master_weights)
        _log.info("Step %d: acceptance length %.2f on held-out prompts", step, length)
        return length

    def _log_step(self, metrics: StepMetrics) -> StepMetrics:
        elapsed = self._start.elapsed_seconds + metrics.elapsed_seconds
        metrics = dataclasses.replace(metrics, elapsed_seconds=elapsed)
        if self._logs:
            self._logs.add(metrics)
        self._logged = dataclasses.replace(self._start, step=metrics.step, elapsed_seconds=elapsed)
        return metrics

    def _save(self) -> None:
        if self._logs:
            self._logs.sync()
            self._saver.start(self._logged, self._pipeline.optimizer.snapshot)

    def _save_last(self) -> None:
        self._saver.finish()
        if self._saver.saved_step < self._logged.step == self._pipeline.optimizer.whole_step:
            if self._is_leader:
                _log.info("Saving step %d", self._logged.step)
            self._save()
            self._saver.finish()

    def _rescue(self, error: BaseException) -> None:
        """Save the last finished step, unless the fault has touched the weights."""
        try:
            self._saver.finish()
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
