"""What all tests share: fresh processes, and the library's own threads ordered by events."""

import functools
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import torch

from torch_threadsafe_compile._proof import processes
from torch_threadsafe_compile._proof.interleaving import (
    PATIENCE,
    Gate,
    beside,
    spawn,
    spawn_until,
    wait,
)
from torch_threadsafe_compile._proof.processes import ChildFailed

__all__ = ["PATIENCE", "ChildFailed", "Gate", "beside", "spawn", "spawn_until", "wait"]

ROOT = Path(__file__).parent.parent
processes.PRELOAD.append("pytest")


def in_fresh_process(function, *args, patience=2 * PATIENCE, **kwargs):
    """Call a module-level function where torch is unpatched and unused, and sees any GPU."""
    call = functools.partial(function, *args, **kwargs)
    has_gpu = torch.cuda.is_available()
    return processes.in_fresh_process(call, patience=patience, new_interpreter=has_gpu)


def run_python(*arguments, **options):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=environment, **options)


def run_script(source):
    """Run source in a new interpreter, for tests in which the order of imports matters."""
    result = run_python("-c", textwrap.dedent(source), timeout=PATIENCE)
    assert result.returncode == 0, result.stderr
    return result
