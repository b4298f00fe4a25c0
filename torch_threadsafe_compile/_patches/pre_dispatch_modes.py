"""The stack of pre-dispatch modes that export traces with (every release).

In other threads `get_proxy_mode()` returns the export's mode, and their own tracing can pop it.
"""

import threading
from types import ModuleType

from .._mechanisms.edits import SetAttribute, hide_from_dynamo
from .._patch import Edit, Patch, require


def _plan(ops: ModuleType) -> list[Edit]:
    stack = type(require(ops, "_mode_stack_state_for_pre_dispatch"))
    hide_from_dynamo(stack.__init__)  # it now runs wherever a thread first looks at the stack
    per_thread = type(stack.__name__, (stack, threading.local), {})
    return [SetAttribute(ops, "_mode_stack_state_for_pre_dispatch", per_thread())]


PATCH = Patch("pre_dispatch_modes", "torch._ops", _plan)
