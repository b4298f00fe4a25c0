"""The traces and the compile that a call runs beside, and when they must go on."""

import concurrent.futures
import linecache
import time
from collections.abc import Callable

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from ..._mechanisms.global_lock import GLOBAL_LOCK
from ..._mechanisms.stacks import innermost_frames
from ..._mechanisms.threads import module_of
from ..interleaving import PATIENCE
from ..races.support import Pause, Pausing, compile_cold, traced_modules
from .calls import Call

COMPILE = "torch.compile"


def call_a_module() -> None:
    Pausing()(torch.ones(2, 4))


def _made_graph(pause: Pause) -> list[str]:
    return _targets(make_fx(Pausing(pause))(torch.ones(2, 4)).graph)


def _exported_graph(pause: Pause) -> list[str]:
    return _targets(torch.export.export(Pausing(pause), (torch.ones(2, 4),), strict=False).graph)


def _targets(graph: torch.fx.Graph) -> list[str]:
    return [str(node.target) for node in graph.nodes]


WORKS: dict[str, Callable[[Pause], object]] = {
    "symbolic_trace": traced_modules,
    "make_fx": _made_graph,
    "torch.export": _exported_graph,
    COMPILE: compile_cold,
}


def wait_while_it_can_run(call: Call, parked_in: str, seconds: float) -> None:
    """Return once the call has ended, or needs the parked thread to end first.

    Any thread's wait counts, since the call may have handed its work on. A wait that we cannot
    see lasts `seconds`, or half as long as a gate holds.
    """
    deadline = time.monotonic() + min(seconds, PATIENCE / 2)
    while not concurrent.futures.wait([call.future], 0.005).done:
        if GLOBAL_LOCK._waiters or time.monotonic() > deadline:
            return
        if parked_in == COMPILE and _someone_is_at_dynamos_lock():
            return


def _someone_is_at_dynamos_lock() -> bool:
    """That lock is written in C, so a thread that waits for it stands at the `with` line."""
    return any(
        "compile_lock" in linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)
        for frame in innermost_frames().values()
        if module_of(frame).startswith("torch.")
    )
