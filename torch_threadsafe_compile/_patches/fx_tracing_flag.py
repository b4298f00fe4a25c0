"""The flag that `Tracer.trace` sets and `is_fx_symbolic_tracing` reads (to torch 2.13).

Every compiled call reads it, and raises "Detected that you are using FX to symbolically trace a
dynamo-optimized function" if any thread is tracing.
"""

import threading
from types import ModuleType

from .._mechanisms.per_thread import per_thread_globals
from .._patch import Edit, NotNeeded, Patch, require


def _plan(symbolic_trace: ModuleType) -> list[Edit]:
    require(symbolic_trace, "is_fx_symbolic_tracing")
    if isinstance(vars(symbolic_trace).get("_is_fx_tracing_tls"), threading.local):
        raise NotNeeded("this torch keeps the flag per thread")
    return per_thread_globals(symbolic_trace, {"_is_fx_tracing_flag": False})


PATCH = Patch("fx_tracing_flag", "torch.fx._symbolic_trace", _plan)
