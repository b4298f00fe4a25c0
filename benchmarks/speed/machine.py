"""Shares one GPU among subprocesses, which import and compile side by side and are timed alone.

While one is timed, the others are stopped by a signal. A lock would not do: a command cannot take
one between compiling and its first step, and any kernel of another process would cost it time.
"""

import contextlib
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "DFLASH_CACHE_DIR")
_POLL_SECONDS, _LONGEST_TIMING_SECONDS = 0.02, 100
_SPARE_GIB = 4  # for the CUDA contexts of processes that have reserved nothing


class Failed(Exception):
    """A process ended early, or ran out of time."""


class Process:
    """A process with its children, and a clock that stands still while they are stopped."""

    def __init__(self, popen: subprocess.Popen[bytes], log: Path) -> None:
        self.popen, self.log = popen, log
        self.awaits_timing = False
        self._seconds, self._running_since = 0.0, time.monotonic()

    @property
    def seconds(self) -> float:
        since = self._running_since
        return self._seconds + (time.monotonic() - since if since else 0)

    def set_running(self, running: bool) -> None:
        if running != bool(self._running_since):
            self.signal(signal.SIGCONT if running else signal.SIGSTOP)
            self._seconds, self._running_since = self.seconds, time.monotonic() if running else 0

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.popen.pid, number)

    def failure(self, cause: str) -> Failed:
        last_line = self.log.read_text(errors="replace").strip().rpartition("\n")[2]
        return Failed(f"{cause}. {self.log} ends with: {last_line[:300]}")


class Machine:
    """One thread drives each process. `_changed` guards the attributes that follow it."""

    def __init__(self, logs: Path, scratch: Path, seconds: float) -> None:
        self.logs, self.scratch = logs, scratch
        self.deadline = time.monotonic() + seconds
        self._gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
        self.gpu_name, self._gib = _describe_gpu(self._gpu)
        self._changed = threading.Condition()
        self._processes: list[Process] = []
        self._reserved: dict[str, float] = {}
        self._timed: Process | None = None
        self._timed_since = 0.0

    @contextlib.contextmanager
    def python(
        self,
        name: str,
        arguments: Sequence[object],
        checkout: Path = ROOT,
        caches_of: str | None = None,
        is_urgent: bool = False,
        pass_fds: Sequence[int] = (),
    ) -> Iterator[Process]:
        """Run Python on a checkout until the block ends. The caches of a new name start empty."""
        caches = self.scratch / "caches" / _file_name(caches_of or name)
        environment = os.environ | {variable: str(caches / variable) for variable in _CACHES}
        path = filter(None, [str(checkout), os.environ.get("PYTHONPATH")])
        environment |= {
            "PYTHONPATH": os.pathsep.join(path),
            "PYTHONUNBUFFERED": "1",
            "CUDA_VISIBLE_DEVICES": self._gpu if self.gpu_name else "",
        }
        command = [sys.executable, *map(str, arguments)]
        if not is_urgent:  # leave the cores to the process whose start is timed
            command = ["nice", *command]
            environment.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
        log = self.logs / f"{_file_name(name)}.log"
        with log.open("wb") as file, self._changed:
            popen = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                env=environment,
                pass_fds=pass_fds,
                process_group=0,
            )
            self._processes.append(process := Process(popen, log))
            self._update()
        try:
            yield process
        finally:
            process.signal(signal.SIGKILL)
            popen.wait()
            with self._changed:
                self._processes.remove(process)
                self.resume_others(process)

    def wait(self, process: Process, is_done: Callable[[], object]) -> None:
        """Poll until `is_done`. Raise `Failed` if the process ends first, or time runs out."""
        while True:
            status = process.popen.poll()
            if is_done():
                return
            if status is not None:
                raise process.failure(f"it ended with status {status}")
            if (now := time.monotonic()) > self.deadline:
                raise process.failure("--seconds ran out, or the benchmark was interrupted")
            if self._timed is process and now - self._timed_since > _LONGEST_TIMING_SECONDS:
                raise process.failure(f"it held up the others for {_LONGEST_TIMING_SECONDS} s")
            time.sleep(_POLL_SECONDS)

    def reserve(self, job: str, gib: float) -> None:
        """Give up the GPU memory that a job has reserved, and wait until this much is free."""
        gib = min(gib, self._gib)
        with self._changed:
            self._reserved.pop(job, None)
            self._changed.notify_all()
            self._changed.wait_for(
                lambda: not gib or gib + sum(self._reserved.values()) <= self._gib
            )
            self._reserved[job] = gib

    def stop_others(self, process: Process) -> None:
        """Stop a process until no other is being timed, and then let it alone run."""
        with self._changed:
            process.awaits_timing = True
            self._update()
            self._changed.wait_for(lambda: self._timed is None)
            process.awaits_timing = False
            self._timed_since, self._timed = time.monotonic(), process
            self._update()

    def resume_others(self, process: Process) -> None:
        with self._changed:
            if self._timed is process:
                self._timed = None
            self._update()

    def _update(self) -> None:
        for each in self._processes:
            each.set_running(each is self._timed if self._timed else not each.awaits_timing)
        self._changed.notify_all()


def _describe_gpu(gpu: str) -> tuple[str | None, float]:
    """Return a GPU's name and its free GiB, without the seconds that importing torch takes."""
    if not gpu or not shutil.which("nvidia-smi"):
        return None, math.inf
    query = ["nvidia-smi", "-i", gpu, "--query-gpu=name,memory.free", "--format=csv,noheader"]
    name, _, free = subprocess.check_output(query, text=True).rpartition(",")
    return name, float(free.split()[0]) / 1024 - _SPARE_GIB


def _file_name(name: str) -> str:
    return "-".join(re.findall(r"[\w.]+", name))
