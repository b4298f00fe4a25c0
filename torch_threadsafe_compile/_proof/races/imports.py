"""The first import of the compiler, which torch leaves to whichever thread needs it."""

import importlib
import sys
from typing import Any

import torch

from ... import status
from ..interleaving import PATIENCE, Gate, spawn_parked, spawn_until
from . import race
from .support import count_waiting_as_reached


@race(
    "first_import",
    "partially initialized module|deadlock detected",
    new_interpreter=True,
    slow=True,
)
def overlapping_first_imports() -> None:
    bootstrap: Any = sys.modules["_frozen_importlib"]
    first, second = Gate(), Gate()
    load, is_deadlock = bootstrap._load_unlocked, bootstrap._ModuleLock.has_deadlock

    def park_inside_dynamo(spec: Any) -> Any:
        if spec.name.startswith("torch._dynamo."):
            first.park()
        return load(spec)

    def announce_wait(lock: Any) -> Any:  # Python asks this before it waits for another's import
        verdict = is_deadlock(lock)
        second.reached.set()
        return verdict

    assert "torch._dynamo" not in sys.modules, "the compiler is imported already"
    bootstrap._load_unlocked = park_inside_dynamo
    bootstrap._ModuleLock.has_deadlock = announce_wait
    count_waiting_as_reached(second)
    imports = [
        spawn_parked(first, importlib.import_module, "torch._dynamo"),
        spawn_until(second, importlib.import_module, "torch._dynamo.eval_frame"),
    ]
    first.open()
    for future in imports:
        future.result(PATIENCE)
    assert status()["compile_turn"]["state"] != "pending", "an import slipped past its hook"
    assert torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1)) == 2
