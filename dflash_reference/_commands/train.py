"""`train`: train a drafter for a target model."""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch_threadsafe_compile

from .._base.errors import InputError
from .._base.launch import Launch
from .._base.metrics import StepMetrics
from .._concurrency.watchdog import stacks_if_frozen
from .._data.sources import sources_of, token_cache
from .._settings.config_file import read_config_file
from .._settings.fields import flag, setting
from .._settings.training import TrainConfig, overruled_by
from .._training.folder import RunFolder
from .flags import command, flags_of

if TYPE_CHECKING:
    from .._concurrency.processes import Processes
    from .._training.estimate import Estimate
    from .._training.sources import OpenSources

_log = logging.getLogger(__name__)

_OnStep = Callable[[StepMetrics], None] | None


@dataclass(frozen=True)
class ConfigFlag:
    config: str | None = setting(None, "TOML file of settings; flags override it", metavar="FILE")


def train(config: TrainConfig, *, on_step: _OnStep = None) -> Path:
    """Train a drafter and return its folder. `on_step` is called in the calling thread.

    Bad input raises `InputError`. If a thread fails, the others stop and its error is raised here,
    with notes on the remedy and the last good checkpoint. After saving, SIGINT raises
    `KeyboardInterrupt`, and SIGTERM or SIGHUP `SystemExit`.
    """
    if config.dry_run:
        _log.info("%s", dry_run(config))
        return RunFolder(config.out).drafter
    return train_on(None, config, on_step)


def dry_run(config: TrainConfig) -> "Estimate":
    """Plan a run and predict what it needs, without its weights and without touching `out`."""
    data, held_out = sources_of(config, token_cache(config))

    from .._concurrency.processes import Processes
    from .._training.estimate import estimate
    from .._training.run import TrainingRun
    from .._training.sources import live_sources

    return estimate(TrainingRun(config, Processes(), live_sources).make_plan(data, held_out))


def train_on(open_sources: "OpenSources | None", config: TrainConfig, on_step: _OnStep) -> Path:
    """Train on the hidden states of these sources. None stands for the live target."""
    folder, launch = RunFolder(config.out), Launch.of_this_process()
    with contextlib.ExitStack() as stack:
        # First, so that the others notice if this one fails.
        processes = _join(launch, stack) if launch.size > 1 else None
        if launch.is_leader:
            stack.enter_context(folder.claimed(config.resume))
        data, held_out = sources_of(config, token_cache(config))
        if not config.has_stored_states:
            data.check()
        processes = processes or _join(launch, stack)

        from .._training.run import TrainingRun
        from .._training.sources import live_sources
        from .reports import write_run_report

        torch_threadsafe_compile.enable()
        stack.callback(torch_threadsafe_compile.disable)
        run = TrainingRun(config, processes, open_sources or live_sources)
        run.train(data, held_out if launch.is_leader else None, on_step)
        if launch.is_leader and config.report:
            write_run_report(run)
    return folder.drafter


def _join(launch: Launch, stack: contextlib.ExitStack) -> "Processes":
    import numpy  # noqa: F401  # torch would swallow a Ctrl-C that came while it imports this

    from .._concurrency.processes import Processes

    stack.enter_context((processes := Processes(launch)).joined())
    return processes


def config_from(file: str | None, flags: dict[str, Any]) -> TrainConfig:
    """Put flags over a config file. `--resume --out FOLDER` alone uses that folder's file."""
    if file is None and flags.get("resume") and not flags.keys() >= {"target", "data"}:
        kept = RunFolder(flags["out"]).config if "out" in flags else None
        file = str(kept) if kept and kept.is_file() else None
    settings = {} if file is None else read_config_file(file)
    settings |= overruled_by(flags) | flags
    if missing := [flag(name) for name in ("target", "data", "out") if name not in settings]:
        raise InputError(f"the following arguments are required: {', '.join(missing)}")
    return TrainConfig(**settings)


@command("train", "train a drafter for a target model", flags_of(ConfigFlag, TrainConfig))
def main(config: str | None = None, **flags: Any) -> None:
    checked = config_from(config, flags)
    if checked.dry_run:
        print(dry_run(checked))
        return

    from .._report.console import ProgressDisplay

    is_leader = Launch.of_this_process().is_leader
    with stacks_if_frozen(checked.stall_seconds), ProgressDisplay("step") as display:
        drafter = train(checked, on_step=display.step if is_leader else None)
    if is_leader:
        print(f"The drafter is in {drafter}")
