"""List the process-wide state that torch changes while it traces, compiles or is in a block.

Each workload runs once to get imports and caches out of the way. It then runs again, and is stopped
at intervals while a second thread reads every global and class attribute of torch, `builtins` and
`math`, torch's config values, the environment and some switches in C++. Listed is what that thread
saw changed, and what was put back by the end: the pattern that breaks other threads.

    python tools/audit_globals.py            # what another thread sees on stock torch
    python tools/audit_globals.py --library  # what it still sees after enable()
    python tools/audit_globals.py --blocks   # the same, for context managers instead of traces
    python tools/audit_globals.py --scan     # every block in torch's source that writes such state
"""

import argparse
import ast
import collections
import functools
import gc
import io
import os
import re
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch._inductor.config
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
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
    "attention backends": lambda: str(torch.nn.attention._cur_sdpa_kernel_backends(True)),
    "anomaly mode": lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
    "sparse checks": torch.sparse.check_sparse_tensor_invariants.is_enabled,
    "fuser": torch._C._jit_texpr_fuser_enabled,
    "print options": lambda: str(torch._tensor_str.get_printoptions()),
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


def blocks() -> dict[str, Callable[[], Any]]:
    autograd, checkpoint = torch.autograd, torch.utils.checkpoint
    return {
        "sdpa_kernel": lambda: sdpa_kernel(SDPBackend.MATH),
        "dual_level": autograd.forward_ad.dual_level,
        "jvp": torch._functorch.eager_transforms.jvp_increment_nesting,
        "compiled autograd": lambda: torch._dynamo.compiled_autograd._enable(lambda graph: graph),
        "detect_anomaly": autograd.detect_anomaly,
        "allow_mutation_on_saved_tensors": autograd.graph.allow_mutation_on_saved_tensors,
        "checkpoint's early stop": lambda: checkpoint.set_checkpoint_early_stop(False),
        "checkpoint's debug mode": lambda: checkpoint.set_checkpoint_debug_enabled(True),
        "parametrize.cached": torch.nn.utils.parametrize.cached,
        "cudnn.flags": torch.backends.cudnn.flags,
        "mkldnn.flags": torch.backends.mkldnn.flags,
        "nnpack.flags": torch.backends.nnpack.flags,
        "printoptions": lambda: torch._tensor_str.printoptions(precision=1),
        "sparse checks": torch.sparse.check_sparse_tensor_invariants,
        "fuser": lambda: torch.jit._fuser.fuser("fuser1"),
        "profile": torch.profiler.profile,
        "emit_itt": autograd.profiler.emit_itt,
        "device": lambda: torch.device("meta"),
        "safe_globals": lambda: torch.serialization.safe_globals([Path]),
        "fresh_cache": torch._inductor.utils.fresh_cache,
    }


def audit_block(make_block: Callable[[], Any]) -> set[str]:
    with ThreadPoolExecutor(1) as observer:
        for _ in range(2):  # the first time gets imports out of the way
            before = observer.submit(snapshot).result()
            with make_block():
                seen = differences(before, observer.submit(snapshot).result())
        return seen - differences(before, observer.submit(snapshot).result())


def restored_in(function: ast.FunctionDef, shared: set[str]) -> Iterator[str]:
    """Yield the globals and setters that a context manager or a `finally` writes to."""
    nodes = list(ast.walk(function))
    declared = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
    decorators = "".join(map(ast.unparse, function.decorator_list))
    if "contextmanager" not in decorators and function.name != "__exit__":
        endings = [step for node in nodes if isinstance(node, ast.Try) for step in node.finalbody]
        nodes = [node for step in endings for node in ast.walk(step)]
    for node in nodes:
        if isinstance(node, ast.Call):
            if re.search(r"(\b|_)set_\w+$|\.(append|pop|clear)$", text := ast.unparse(node.func)):
                yield from [f"{text}()"] if text.partition(".")[0] in shared else []
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            root = re.split(r"[.\[]", text := ast.unparse(node))[0]
            yield from [text] if root in declared or (root != text and root in shared) else []


def scan() -> Iterator[str]:
    """Read torch's source. What C++ keeps per thread is listed too, since nothing here shows it."""
    root = Path(torch.__file__).parent
    for path in sorted(set(root.rglob("*.py")) - set(root.glob("testing/**/*.py"))):
        if not re.search("contextmanager|__exit__|finally:", source := path.read_text()):
            continue
        body = ast.parse(source).body
        functions = [step for node in body for step in [node, *getattr(node, "body", [])]]
        shared = {"cls", *(getattr(node, "name", "") for node in body)}
        for node in body:
            if isinstance(node, ast.Import | ast.ImportFrom | ast.Assign | ast.AnnAssign):
                is_per_thread = re.search(r"local\(\)|ContextVar\(", text := ast.unparse(node))
                shared.update([] if is_per_thread else re.findall(r"\w+", text.partition("=")[0]))
        for function in functions:
            if isinstance(function, ast.FunctionDef) and (
                found := set(restored_in(function, shared))
            ):
                place = f"{path.relative_to(root)}:{function.lineno} {function.name}"
                yield f"{place}: {', '.join(sorted(found))}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--library", action="store_true", help="call enable() first")
    parser.add_argument("--samples", type=int, default=20, help="stops in each workload")
    parser.add_argument("--blocks", action="store_true", help="audit context managers")
    parser.add_argument("--scan", action="store_true", help="read the source, and run nothing")
    arguments = parser.parse_args()
    if arguments.scan:
        print(*scan(), sep="\n")
        return
    if arguments.library:
        torch_threadsafe_compile.enable(allow_untested=True)
    warnings.simplefilter("ignore")
    found = collections.defaultdict(list)
    check = audit_block if arguments.blocks else functools.partial(audit, samples=arguments.samples)
    for label, workload in (blocks() if arguments.blocks else workloads()).items():
        for name in check(workload):
            found["math.*" if name.startswith("math.") else name].append(label)
    for name, labels in sorted(found.items()):
        print(f"{name}: {', '.join(dict.fromkeys(labels))}")
    print(f"torch {torch.__version__}: another thread saw {len(found)} names change")


if __name__ == "__main__":
    main()
