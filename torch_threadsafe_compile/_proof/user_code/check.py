"""The runs of one check, in order.

1. Serially, in the test's thread: twice from a cold compile cache, then warm.
2. Alone in another thread. This is repeated after each later run, to find lasting damage.
3. Beside a thread that is parked in `symbolic_trace`, `make_fx`, an export and a compile in turn.
   That thread goes on if the call has to wait for it, and its result is checked too.
4. In several threads behind a barrier: from a cold cache, then warm.
5. A module call and the works of step 3, each alone, to find harm to later tests.
"""

import concurrent.futures
import contextlib
import functools
import logging
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from ..interleaving import Gate
from ..races.support import keep_cuda_stand_in_alive, no_pause
from . import graphs, parked, report
from .calls import Call, in_present_modes, switching_often
from .findings import bystanders, findings_of
from .results import differences
from .settings import Settings, check_has_run

_LEAST_TIMEOUT = 60.0  # seconds


class _NoUseGoingOn(Exception):
    pass


class Check:
    def __init__(self, function: Callable[[], Any], settings: Settings) -> None:
        self._function, self._settings = in_present_modes(function), settings
        self._report = report.Report()
        self._serial: list[Call] = []
        self._started: list[Call] = []
        self._timeout = settings.timeout or _LEAST_TIMEOUT
        self._draws = self._always_compiles = False

    def run(self) -> Any:
        """Return the serial result, or raise `AssertionError` with the report."""
        __tracebackhide__ = True
        keep_cuda_stand_in_alive()
        try:
            # Our own traces build modules, which draws random numbers.
            with graphs.counting(), _without_trace_records(), torch.random.fork_rng(devices=[]):
                result = self._run_serially()
                with contextlib.suppress(_NoUseGoingOn):
                    self._run_in_threads()
        finally:
            if not self.stuck():  # it may hold Dynamo's lock
                graphs.empty_cache()  # our counters are in the compiled code
        if self._report.sections:
            self._report.notes += [report.DRAWS] * self._draws
            self._report.notes += [report.RECOMPILES] * self._always_compiles
            raise AssertionError(str(self._report))
        return result

    def stuck(self, grace: float = 0) -> bool:
        """Whether a thread that this check started is still running, `grace` seconds from now."""
        futures = [call.future for call in self._started]
        return bool(concurrent.futures.wait(futures, grace).not_done)

    def _run_serially(self) -> Any:
        """In the test's own thread, so that an error is an ordinary one."""
        __tracebackhide__ = True
        first, cold, warm = (Call("serial", self._function) for _ in range(3))
        generator = torch.get_rng_state()
        graphs.empty_cache()
        check_has_run(result := first.run())
        # Lazy set-up can break graphs, so the first run's are not those that threads will compile.
        graphs.empty_cache()
        began = time.monotonic()
        cold.run()
        if self._settings.timeout is None:  # at worst each thread compiles, one after the other
            self._timeout += 3 * self._settings.threads * (time.monotonic() - began)
        warm.run()
        for call in (cold, warm):
            if difference := differences(call.leaves, first.leaves, self._settings):
                raise AssertionError(report.UNREPEATABLE.format(difference))
        self._serial = [cold, warm]
        self._draws = not torch.equal(generator, torch.get_rng_state())
        return result

    def _run_in_threads(self) -> None:
        alone = self._alone("alone in another thread", report.PER_THREAD)
        self._always_compiles = all(call.graphs.compiled for call in (*self._serial, alone))
        rehearsals = {name: call for name in parked.WORKS if (call := self._rehearse(name))}
        for name, rehearsal in rehearsals.items():
            with self._run(run := f"beside a parked {name}"):
                self._beside(run, name, rehearsal)
        for cache in ("cold", "warm"):
            with self._run(run := f"in {self._settings.threads} threads with a {cache} cache"):
                if cache == "cold":
                    graphs.empty_cache()
                self._together(run)
        self._look_for_damage(rehearsals)

    def _look_for_damage(self, rehearsals: dict[str, Call]) -> None:
        """Overlapping traces can leave torch broken in ways that the function does not notice."""
        works: dict[str, Callable[[], object]] = {"module call": parked.call_a_module}
        works |= {name: functools.partial(parked.WORKS[name], no_pause) for name in rehearsals}
        for name, work in works.items():
            call = self._start(name, work)
            if self._judge(f"afterwards, in a plain {name}", {call: [rehearsals.get(name, call)]}):
                self._report.notes.append(report.DAMAGE)
                return

    @contextlib.contextmanager
    def _run(self, run: str) -> Iterator[None]:
        """Keep each run from being blamed for what those before it did."""
        if self._always_compiles:
            graphs.empty_cache()
        yield
        if self._always_compiles or run in self._report.sections:
            graphs.empty_cache()
        self._alone(f"alone, after the run {run}", report.LASTING)

    def _alone(self, run: str, explanation: str) -> Call:
        call = self._start("the call", self._function)
        if self._judge(run, {call: self._serial}):
            self._report.notes.append(explanation)
            raise _NoUseGoingOn
        return call

    def _together(self, run: str) -> None:
        barrier = threading.Barrier(self._settings.threads)
        with switching_often():
            try:
                names = [f"thread {index + 1}" for index in range(barrier.parties)]
                calls = [self._start(name, self._function, barrier) for name in names]
            except BaseException:  # such as the system's limit on threads
                barrier.abort()
                raise
            self._judge(run, dict.fromkeys(calls, self._serial))

    def _rehearse(self, name: str) -> Call | None:
        """Do the work undisturbed, for its result and to see that it can be done here."""
        reached = threading.Event()
        call = self._start("the parked thread", functools.partial(parked.WORKS[name], reached.set))
        # The first in a process imports much, which the user's timeout does not allow for.
        if self.stuck(_LEAST_TIMEOUT):
            self._judge(f"before the run beside a parked {name}", {call: [call]})
        call.join()
        if (error := call.future.exception()) or not reached.is_set():
            why = repr(error) if error else "it is turned off"
            _warn(f"nothing was run beside {name}, which does not work here even alone: {why}")
            return None
        if name == parked.COMPILE and not call.graphs.ran:
            _warn(
                f"compiled graphs cannot be counted on torch {torch.__version__}, so silent eager "
                "fallbacks go unnoticed. Upgrade torch-threadsafe-compile."
            )
        return call

    def _beside(self, run: str, name: str, rehearsal: Call) -> None:
        gate = Gate()
        try:
            other = self._start(rehearsal.name, functools.partial(parked.WORKS[name], gate.park))
            other.future.add_done_callback(lambda _: gate.reached.set())
            gate.reached.wait(_LEAST_TIMEOUT)
            call = self._start("the call", self._function)
            parked.wait_while_it_can_run(call, name, self._timeout)
        finally:
            gate.open()
        self._judge(run, {call: self._serial, other: [rehearsal]})

    def _start(
        self, name: str, function: Callable[[], Any], barrier: threading.Barrier | None = None
    ) -> Call:
        call = Call(name, function)
        call.start(barrier)
        self._started.append(call)
        return call

    def _judge(self, run: str, serial_runs: dict[Call, list[Call]]) -> bool:
        calls = list(serial_runs)
        concurrent.futures.wait([call.future for call in calls], self._timeout)
        found = [f for c in calls for f in findings_of(c, serial_runs[c], self._settings)]
        hangs = self.stuck()
        failed = self._report.add(run, [*found, *(bystanders(calls) if hangs else ())])
        if hangs:
            self._report.notes.append(report.STUCK.format(self._timeout))
            raise _NoUseGoingOn
        for call in calls:
            call.join()
        self._started.clear()
        return failed


def _without_trace_records() -> contextlib.AbstractContextManager[object]:
    """pytest would show hundreds of torch's empty records for TORCH_TRACE below our report."""
    is_wanted = bool(os.environ.get("TORCH_TRACE"))
    return mock.patch.object(logging.getLogger("torch.__trace"), "disabled", not is_wanted)


def _warn(message: str) -> None:
    warnings.warn(f"check_threads: {message}", RuntimeWarning, stacklevel=2)
