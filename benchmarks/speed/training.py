"""Times `train` from outside, by its command line and `metrics.jsonl`, which any release has."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from machine import ROOT, Failed, Machine, Process

_SETTLING_STEPS = 6  # the queue has filled during the wait


@dataclass
class Run:
    name: str
    process: Process
    metrics: Path

    def steps(self) -> int:
        return self.metrics.read_bytes().count(b"\n") if self.metrics.exists() else 0

    def rows(self) -> list[dict[str, Any]]:
        return list(map(json.loads, self.metrics.read_text().split("\n")[:-1]))

    def has_finished(self) -> bool:
        return any(row["step"] == row["total_steps"] for row in self.rows()[-1:])


@dataclass(frozen=True)
class Training:
    machine: Machine
    record: Callable[[str, float], None]
    target: Path
    data: Callable[[], Path]  # which may wait for `regenerate`
    test: Path
    timed_steps: int
    common_flags: Sequence[str]
    eval_flags: Sequence[str]

    def starts(self, name: str) -> None:
        """Measure a cold start, beside others' compiling but ahead of it, and then a warm one."""
        flags = ["--validation-data", self.test]
        with self._run(name, flags, is_urgent=True) as run:
            self._time_start(run, "cold")
            self._time_steps(run)
        with self._run(f"{name}, again", flags, is_urgent=True, caches_of=name) as run:
            self.machine.stop_others(run.process)
            self._time_start(run, "warm")

    def rate(self, name: str, checkout: Path) -> None:
        with self._run(name, [], checkout=checkout) as run:
            self._time_steps(run)

    def whole_run(self, name: str, flags: Sequence[str], checkout: Path = ROOT) -> None:
        """Train to the end. This checkout's `eval` measures the drafters of all."""
        with self._run(name, flags, checkout=checkout) as run:
            self._time_steps(run)
            self.machine.wait(run.process, (drafter := run.metrics.with_name("drafter")).exists)
        self.record(f"{name}: steps", run.steps())
        inputs = "--drafter", drafter, "--data", self.test, *self.eval_flags
        command = ["-m", "dflash_reference", "eval", *inputs, "--no-baseline", "--json"]
        with self.machine.python(f"{name}, eval", command, caches_of=name) as process:
            self.machine.wait(process, lambda: process.popen.returncode == 0)
        result = json.loads(process.log.read_text().splitlines()[-1])
        self.record(f"{name}: acceptance length", result["acceptance_length"])

    @contextlib.contextmanager
    def _run(self, name: str, flags: Sequence[object], **options: Any) -> Iterator[Run]:
        out = Path(tempfile.mkdtemp(dir=self.machine.scratch))
        files = "--target", self.target, "--data", self.data(), "--out", out
        command = ["-P", "-m", "dflash_reference", "train", *files, *self.common_flags, *flags]
        with self.machine.python(name, command, **options) as process:
            run = Run(name, process, out / "metrics.jsonl")
            try:
                yield run
            finally:
                if run.steps():
                    shutil.copy(run.metrics, process.log.with_suffix(".jsonl"))

    def _time_start(self, run: Run, caches: str) -> None:
        self.machine.wait(run.process, run.steps)
        self.record(f"{caches} start: seconds", run.process.seconds)

    def _time_steps(self, run: Run) -> None:
        self.machine.wait(run.process, run.steps)
        self.machine.stop_others(run.process)
        end = run.steps() + _SETTLING_STEPS + self.timed_steps
        self.machine.wait(run.process, lambda: run.steps() >= end or run.has_finished())
        self.machine.resume_others(run.process)
        rows = run.rows()[1:end][-self.timed_steps :]
        if len(rows) < self.timed_steps:
            raise Failed(f"the run is too short to time {self.timed_steps} steps after its first")
        seconds = sum(row["tokens"] / row["tokens_per_second"] for row in rows)
        self.record(f"{run.name}: tokens/s", sum(row["tokens"] for row in rows) / seconds)
