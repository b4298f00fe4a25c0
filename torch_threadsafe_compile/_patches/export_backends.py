"""cuDNN, mkldnn and NNPACK, which an export switches off for all threads (every release).

Beside a `flags` block of the user's they stay off for good, so the two are serialized. Another
thread's convolution meanwhile gets another kernel, which we cannot prevent, and report once.
"""

import contextlib
import sys
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from .._mechanisms import settings
from .._mechanisms.block_wrapper import MakeBlock, WrapBlock
from .._mechanisms.edits import hide_from_dynamo, module_subclass
from .._mechanisms.threads import single_threaded
from .._patch import Edit, Patch
from .serialized_blocks import BACKENDS

# The functions whose kernel depends on those backends.
_USERS_OF_BACKENDS = {
    "torch.nn.functional": [f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)],
    "torch._VF": ["lstm", "gru", "rnn_tanh", "rnn_relu"],
}


def _reporting(name: str, base: type[ModuleType], exporter: threading.Thread) -> property:
    def look_up(module: ModuleType) -> Any:
        if (thread := threading.current_thread()) is not exporter:
            settings.report_collision(
                "export's backend switches",
                exporter.name,
                f"Thread {thread.name!r} called {name} while an export in thread {exporter.name!r} "
                "had cuDNN, mkldnn and NNPACK switched off, so it got a slower kernel that rounds "
                "differently.",
                "Export before such threads start, or in a process of its own.",
            )
        return vars(module)[name] if name in vars(module) else base.__getattr__(module, name)

    hide_from_dynamo(look_up, with_callees=True)
    return property(look_up, lambda module, value: vars(module).update({name: value}))


def _watching(switch_off: MakeBlock) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for path, names in ({} if single_threaded() else _USERS_OF_BACKENDS).items():
            module, exporter = sys.modules[path], threading.current_thread()
            base = type(module)
            undo.callback(setattr, module, "__class__", base)
            watchers = {name: _reporting(name, base, exporter) for name in names}
            module.__class__ = module_subclass(base, **watchers)
        yield from BACKENDS.around(switch_off)


def _plan(trace: ModuleType) -> list[Edit]:
    return [WrapBlock(trace, "_ignore_backend_decomps", _watching)]


PATCH = Patch(
    "export_backends", "torch.export._trace", _plan, needs=("export_turn", "decomposition_turn")
)
