"""List the process-wide state that torch changes while it traces or compiles.

Each workload runs once to get imports and caches out of the way. It then runs again, and is stopped
at intervals while a second thread reads every global and class attribute of torch, `builtins` and
`math`, torch's config values, the environment and some switches in C++. Listed is what that thread
saw changed, and what was put back by the end: the pattern that breaks other threads.

    python tools/audit_globals.py            # what another thread sees on stock torch
    python tools/audit_globals.py --library  # what it still sees after enable()
"""

import argparse
import collections
import gc
import io
import os
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch._inductor.config
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._config_module import ConfigModule

import torch_threadsafe_compile

Snapshot = dict[str, tuple[object, int]]
ROOTS = {"torch", "triton", "builtins", "math", "copyreg", "warnings"}
SWITCHES: dict[str, Callable[[], object]] = {
    "default dtype": torch.get_default_dtype,
    "deterministic algorithms": torch.are_deterministic_algorithms_enabled,
    "mkldnn": torch._C._get_mkldnn_enabled,
    "nnpack": torch._C._get_nnpack_enabled,
    "cudnn": torch._C._get_cudnn_enabled,
    "threads": torch.get_num_threads,
    "recursion limit": sys.getrecursionlimit,
    "garbage collector": lambda: (gc.isenabled(), gc.get_threshold()),
}


def read_state() -> Iterator[tuple[str, object]]:
    yield from ((f"<{name}>", read()) for name, read in SWITCHES.items())
    yield from ((f"${name}", value) for name, value in os.environ.items())
    for path, module in list(sys.modules.items()):
        if path.split(".")[0] not in ROOTS or not isinstance(module, types.ModuleType):
            continue
        if isinstance(module, ConfigModule):
            yield from ((f"{path}.{key}", repr(getattr(module, key, ""))) for key in module._config)
            continue
        for name, value in list(vars(module).items()):
            if name in vars(type(module)):  # a property may serve each thread its own
                value = getattr(module, name)
            yield f"{path}.{name}", value
            if issubclass(type(value), type) and value.__module__ == path:
                for member, held in list(vars(value).items()):
                    if type(held).__module__.startswith("torch_threadsafe_compile"):
                        held = getattr(value, member)
                    yield f"{path}.{name}.{member}", held


def snapshot() -> Snapshot:
    sized = (dict, list, set, collections.defaultdict, collections.OrderedDict)
    return {name: (it, len(it) if type(it) in sized else 0) for name, it in read_state()}


def differences(before: Snapshot, now: Snapshot) -> set[str]:
    def same(old: tuple[object, int], new: tuple[object, int]) -> bool:
        if type(old[0]) in (str, int, tuple) and old[0] is not new[0]:
            return repr(old) == repr(new)
        return old[0] is new[0] and old[1] == new[1]

    changed = {name for name in before.keys() & now.keys() if not same(before[name], now[name])}
    return changed | (before.keys() ^ now.keys())


def audit(workload: Callable[[], object], samples: int) -> set[str]:
    calls, every = 0, 0
    seen: set[str] = set()

    def on_event(_frame: types.FrameType, event: str, _argument: Any) -> None:
        nonlocal calls
        calls += event == "call"
        if every and event == "call" and calls % every == 0:
            seen.update(differences(before, observer.submit(snapshot).result()))

    def run() -> None:
        torch._dynamo.reset()
        sys.setprofile(on_event)
        try:
            workload()
        finally:
            sys.setprofile(None)
        torch._dynamo.reset()

    with ThreadPoolExecutor(1) as observer:
        workload()
        run()
        every = max(calls // samples, 1)
        before = observer.submit(snapshot).result()
        run()
        return seen - differences(before, observer.submit(snapshot).result())


def workloads() -> dict[str, Callable[[], object]]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout()).to(device)
    x = torch.ones(2, 4, device=device)
    program = torch.export.export(model, (x,))

    def save_and_load() -> None:
        torch.export.save(program, file := io.BytesIO())
        torch.export.load(io.BytesIO(file.getvalue()))

    def train(backend: str) -> None:
        with (
            torch._inductor.config.patch(fx_graph_cache=False),
            torch._functorch.config.patch(enable_autograd_cache=False),
        ):
            torch.compile(model, backend=backend, dynamic=True)(x).sum().backward()

    return {
        "symbolic_trace": lambda: torch.fx.symbolic_trace(model),
        "make_fx": lambda: make_fx(model)(x),
        "export": lambda: torch.export.export(model, (x,)),
        "strict export": lambda: torch.export.export(model, (x,), strict=True),
        "decompositions": program.run_decompositions,
        "save and load": save_and_load,
        "cond": lambda: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
        "aot_eager": lambda: train("aot_eager"),
        "inductor": lambda: train("inductor"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--library", action="store_true", help="call enable() first")
    parser.add_argument("--samples", type=int, default=20, help="stops in each workload")
    arguments = parser.parse_args()
    if arguments.library:
        torch_threadsafe_compile.enable(allow_untested=True)
    warnings.simplefilter("ignore")
    found = collections.defaultdict(list)
    for label, workload in workloads().items():
        for name in audit(workload, arguments.samples):
            found["math.*" if name.startswith("math.") else name].append(label)
    for name, labels in sorted(found.items()):
        print(f"{name}: {', '.join(dict.fromkeys(labels))}")
    print(f"torch {torch.__version__}: another thread saw {len(found)} names change")


if __name__ == "__main__":
    main()
