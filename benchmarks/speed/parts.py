"""The parts of the benchmark: the jobs that each starts, and the rows that it adds to the table."""

import argparse
import functools
import shlex
import shutil
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import rows
from machine import Machine
from training import Training
from worker import run_worker

PARTS = ("regenerate", "train", "step", "interpreter", "threads", "decoding")
_BASELINE_PROMPTS = 32  # one of its batches
# For a target of SmolLM2-135M's size. These go first, since `train` waits for the answers.
_REGENERATE_GIB, _TRAIN_GIB = 32, 7


class _Scale(NamedTuple):
    answer_tokens: int
    timed_steps: int
    shapes: tuple[str, ...]
    eval_flags: str
    train_flags: str = ""
    whole_run_flags: str = ""


_FULL = _Scale(256, 40, ("reference", "8B"), "--max-new-tokens 128", "", "--epochs 3")
_TOY_RUN = "--steps 4 --validation-prompts 2 --validation-tokens 8"
_TOY = _Scale(8, 2, ("reference",), "--limit 2 --max-new-tokens 8", _TOY_RUN)


class Job(NamedTuple):
    name: str
    work: Callable[[], None]
    gib: float = 0  # reserved before it starts; a worker may ask for its own later


class Parts:
    """Each of PARTS is a method that adds to `jobs`."""

    def __init__(self, options: argparse.Namespace, machine: Machine, table: rows.Table) -> None:
        self._options, self._machine, self._table = options, machine, table
        self._scale = _FULL if machine.gpu_name else _TOY
        self._answers, self._has_regenerated = machine.scratch / "answers.jsonl", threading.Event()
        self.jobs: list[Job] = []
        if "regenerate" not in options.only:
            self._has_regenerated.set()

    def regenerate(self) -> None:
        options, settings = self._options, {"max_new_tokens": self._scale.answer_tokens}
        function, name = "regenerating.measure", "regenerate"
        arguments = name, options.target, options.train, self._answers, settings
        work = self._worker(name, function, *arguments).work

        def keep_answers() -> None:
            try:
                work()
                shutil.copy(self._answers, self._machine.logs)
            finally:
                self._has_regenerated.set()

        self.jobs.append(Job(name, keep_answers, _REGENERATE_GIB))
        self._table.rows.append(rows.REGENERATE)
        if options.baseline:
            name, out = "baseline regenerate", self._new_folder() / "answers.jsonl"
            few = settings | {"limit": _BASELINE_PROMPTS}
            arguments = name, options.target, options.train, out, few
            self.jobs.append(self._worker(name, function, *arguments, checkout=options.baseline))

    def train(self) -> None:
        options, scale, table = self._options, self._scale, self._table
        inputs = options.target, self._data, options.test
        common = scale.train_flags.split(), scale.eval_flags.split()
        training = Training(self._machine, table.record, *inputs, scale.timed_steps, *common)

        def add(method: Callable[..., None], name: str, *arguments: Any) -> None:
            self.jobs.append(Job(name, functools.partial(method, name, *arguments), _TRAIN_GIB))

        add(training.starts, "train")
        if options.baseline:
            add(training.rate, "baseline train", options.baseline)
        flags = shlex.split(options.run_flags or scale.whole_run_flags)
        add(training.whole_run, "run", flags)
        table.rows += rows.TRAIN + rows.run_rows("run", "with the defaults")
        for extra in options.also:
            add(training.whole_run, f"run {extra}", flags + shlex.split(extra))
            table.rows += rows.run_rows(f"run {extra}", f"with `{extra}`", "run")
        if options.whole_baseline:
            add(training.whole_run, "baseline run", flags, options.baseline)
            table.rows += rows.run_rows("baseline run", "of the baseline", "run")

    def step(self) -> None:
        given = {"speculators": self._options.speculators, "SpecForge": self._options.specforge}
        peers = {peer: folder for peer, folder in given.items() if folder}
        for shape in self._scale.shapes:
            self._add_our_step(shape)
            for peer, folder in peers.items():
                name = f"{shape} step, {peer}"
                self.jobs.append(self._worker(name, "steps.measure_peer", shape, peer, folder))
            for kind in self._options.architectures:
                name = f"{shape} step, {kind}"
                self.jobs.append(self._worker(name, "steps.measure_architecture", shape, kind))
            self._table.rows += rows.step_rows(shape, list(peers), self._options.architectures)

    def interpreter(self) -> None:
        if "step" not in self._options.only:
            self._add_our_step("reference")
        function = "threads.measure_interpreter"
        self.jobs.append(self._worker("interpreter", function, self._new_folder()))
        self._table.rows.append(rows.INTERPRETER)

    def threads(self) -> None:
        function = "threads.measure_small_models"
        self.jobs.append(self._worker("threads", function, self._new_folder()))
        self._table.rows.append(rows.THREADS)

    def decoding(self) -> None:
        self.jobs.append(self._worker("decoding", "hybrid.measure", self._new_folder()))
        self._table.rows += rows.DECODING

    def _add_our_step(self, shape: str) -> None:
        self.jobs.append(self._worker(f"{shape} step, ours", "steps.measure_ours", shape))

    def _worker(self, name: str, *arguments: Any, **options: Any) -> Job:
        call = self._machine, self._table.record, name, *arguments
        return Job(name, functools.partial(run_worker, *call, **options))

    def _new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._machine.scratch))

    def _data(self) -> Path:
        self._has_regenerated.wait()
        if self._answers.exists():
            return self._answers
        self._table.note("There are no regenerated answers, so a run trains on those of --train.")
        return self._options.train
