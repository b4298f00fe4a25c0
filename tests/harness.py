"""Fresh processes, and threads whose order is fixed by events."""

import faulthandler
import multiprocessing
import os
import subprocess
import sys
import textwrap
import threading
import traceback
from concurrent.futures import Future
from pathlib import Path

import torch

ROOT = Path(__file__).parent.parent
PATIENCE = 240  # seconds; only a failing test waits this long

# Forking saves importing torch for each test, but CUDA does not survive it.
_processes = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
multiprocessing.set_forkserver_preload(
    ["torch", "torch._dynamo", "torch._inductor.compile_fx", "pytest"]
)


class ChildFailed(Exception):
    pass


def in_fresh_process(function, *args, patience=2 * PATIENCE, **kwargs):
    """Call a module-level function where torch is imported, but unpatched and unused."""
    receiver, sender = _processes.Pipe(duplex=False)
    child = _processes.Process(target=_child, args=(sender, patience, function, args, kwargs))
    child.start()
    sender.close()
    try:
        failure, result = receiver.recv()
    except EOFError:
        failure = "the process hung or crashed"
    child.join()
    if failure:
        raise ChildFailed(failure)
    return result


def _child(sender, patience, function, args, kwargs):
    faulthandler.dump_traceback_later(patience, exit=True)
    try:
        sender.send((None, function(*args, **kwargs)))
    except BaseException:
        sender.send((traceback.format_exc(), None))
    os._exit(0)  # a failed race may have left threads parked


def run_python(*arguments, **options):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=environment, **options)


def run_script(source):
    """Run source in a new interpreter, for tests in which the order of imports matters."""
    result = run_python("-c", textwrap.dedent(source), timeout=PATIENCE)
    assert result.returncode == 0, result.stderr
    return result


def wait(event):
    assert event.wait(PATIENCE), "an event never came"


class Gate:
    """The first thread to call `park` stops there until the gate is opened."""

    def __init__(self):
        self.reached, self._opened = threading.Event(), threading.Event()

    def park(self):
        if not self.reached.is_set():
            self.reached.set()
            wait(self._opened)

    def open(self):
        self._opened.set()


def spawn(function, *args):
    future = Future()

    def run():
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def spawn_until(gate, function, *args):
    """Start a thread, and return its future once it has reached the gate or ended."""
    future = spawn(function, *args)
    future.add_done_callback(lambda _: gate.reached.set())
    wait(gate.reached)
    return future


def beside(gate, parked_work, work):
    """Run all of `work` in this thread while another is parked. Return both results."""
    future = spawn_until(gate, parked_work)
    try:
        assert not future.done(), f"the thread never parked: {future.result()}"
        result = work()
    finally:
        gate.open()
    return future.result(PATIENCE), result
