"""The metadata that tracers put on new nodes, `fx.traceback.annotate`'s included (every release).

One thread's annotations land in another's graph. From torch 2.16 every compiled call guards on
them, so a warm function recompiles when another thread exports or annotates.
"""

from types import ModuleType

from .._mechanisms.per_thread import per_thread_globals
from .._patch import Edit, Patch

_IDLE: dict[str, object] = {
    "current_meta": {},
    "current_replay_node": None,
    "should_preserve_node_meta": False,
    "_should_preserve_node_meta": False,
}


def _plan(traceback: ModuleType) -> list[Edit]:
    return per_thread_globals(traceback, _IDLE)


PATCH = Patch("fx_node_metadata", "torch.fx.traceback", _plan)
