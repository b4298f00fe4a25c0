"""A profile of a few steps, over all threads."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from pathlib import Path

import torch

from .._base.heartbeat import wait_for
from .barrier import Barrier

_log = logging.getLogger(__name__)

_SKIPPED_STEPS, _TRACED_STEPS = 2, 3


class Profiler:
    """Traces a few steps. The main thread starts and stops it while no other is in an operator.

    Drafter threads wait for it between two steps, and target threads between two passes.
    """

    def __init__(self, path: Path | None, steps: range, drafter_threads: int) -> None:
        self._path = path
        traced = steps[: _SKIPPED_STEPS + _TRACED_STEPS][-_TRACED_STEPS:]
        self._switches = {traced.start, traced.stop} if path and steps else set()
        self._barrier = Barrier(drafter_threads + 1)
        self._changed = threading.Condition()  # guards the next two
        self._paused, self._passes = False, 0
        self._profiler: torch.profiler.profile | None = None

    @contextlib.contextmanager
    def target_pass(self) -> Iterator[None]:
        with self._changed:
            wait_for(self._changed, lambda: not self._paused)
            self._passes += 1
        try:
            with torch.profiler.record_function("target pass"):
                yield
        finally:
            with self._changed:
                self._passes -= 1
                self._changed.notify_all()

    @contextlib.contextmanager
    def drafter_step(self, step: int) -> Iterator[None]:
        if step in self._switches:
            self._barrier.wait()
            self._barrier.wait()
        with torch.profiler.record_function("drafter step"):
            yield

    def after_steps(self, done: int, is_end: bool) -> None:
        """Start or stop the trace if that is due. The main thread calls it after `done` steps."""
        if done not in self._switches:
            return
        if not is_end:
            self._barrier.wait()
        with self._targets_paused():
            if self._profiler is None:
                self._start()
            else:
                self.close()
        if not is_end:
            self._barrier.wait()

    def abort(self) -> None:
        self._barrier.close()

    def close(self) -> None:
        """Stop the profiler and write its trace. A failed run leaves the trace so far."""
        profiler, self._profiler = self._profiler, None
        if profiler:
            profiler.stop()
            profiler.export_chrome_trace(str(self._path))
            _log.info("The trace is in %s. Perfetto or chrome://tracing opens it.", self._path)

    @contextlib.contextmanager
    def _targets_paused(self) -> Iterator[None]:
        with self._changed:
            try:
                self._paused = True
                wait_for(self._changed, lambda: not self._passes)
                yield
            finally:
                self._paused = False
                self._changed.notify_all()

    def _start(self) -> None:
        all_threads = torch.profiler._ExperimentalConfig(profile_all_threads=True)  # type: ignore[attr-defined]
        profiler = torch.profiler.profile(experimental_config=all_threads)
        profiler.start()
        self._profiler = profiler
