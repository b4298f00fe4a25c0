"""The metadata that tracers put on new nodes, `fx.traceback.annotate`'s included (every release).

One thread's annotations land in another's graph. From torch 2.16 every compiled call guards on
them, so a warm function recompiles when another thread exports or annotates.
"""

from types import ModuleType

from .._mechanisms.per_thread import per_thread_globals
from .._patch import Edit, Patch

_IDLE: dict[str, object] = {"current_meta": {}, "should_preserve_node_meta": False}
_ADDED_LATER = {"current_replay_node": None, "_should_preserve_node_meta": False}  # 2.10 and 2.11


def _plan(traceback: ModuleType) -> list[Edit]:
    added = {name: idle for name, idle in _ADDED_LATER.items() if name in vars(traceback)}
    return per_thread_globals(traceback, _IDLE | added)


PATCH = Patch("fx_node_metadata", "torch.fx.traceback", _plan)
