"""Calls a function in a subprocess, from where it asks for the GPU and sends back its figures."""

import contextlib
import importlib
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from machine import ROOT, Machine


class Link:
    """The subprocess's end. Each request returns once it has been granted."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def record(self, name: str, value: float) -> None:
        self.request("record", name, value)

    def reserve(self, gib: float) -> None:
        """Wait for GPU memory. What an earlier call reserved must have been freed."""
        self.request("reserve", gib)

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        self.request("stop_others")
        yield
        self.request("resume_others")

    def request(self, *message: object) -> None:
        self._connection.send(message)
        self._connection.recv()


def run_worker(
    machine: Machine,
    record: Callable[[str, float], None],
    name: str,
    function: str,
    *arguments: Any,
    checkout: Path = ROOT,
) -> None:
    """Call `function`, as in "module.name", with a `Link` and the arguments."""
    ours, theirs = multiprocessing.Pipe()
    command, handle = [Path(__file__).resolve(), theirs.fileno()], [theirs.fileno()]
    with ours, theirs, machine.python(name, command, checkout, pass_fds=handle) as process:
        ours.send((function, arguments))
        while True:
            machine.wait(process, ours.poll)
            request, *values = ours.recv()
            if request == "end":
                return
            if request == "record":
                record(*values)
            elif request == "reserve":
                machine.reserve(name, *values)
            else:
                getattr(machine, request)(process, *values)
            ours.send(None)


def _main(connection: Connection) -> None:
    sys.path.append(str(ROOT / "benchmarks" / "trainer"))
    function, arguments = connection.recv()
    module, name = function.split(".")
    getattr(importlib.import_module(module), name)(link := Link(connection), *arguments)
    link.request("end")


if __name__ == "__main__":
    _main(Connection(int(sys.argv[1])))
