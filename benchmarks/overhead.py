"""What enable() costs, as ratios to stock torch in the same run.

    python benchmarks/overhead.py

Two processes are forked from this one, and one calls enable(). They time the same work by turns,
and the figure is the median ratio of those pairs. An idle thread is alive in both, unless the row
says otherwise, since the library takes shortcuts in a process with one thread.
"""

import argparse
import functools
import gc
import itertools
import multiprocessing
import os
import random
import re
import statistics
import subprocess
import sys
import threading
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import torch._inductor.compile_fx
import torch._inductor.cudagraph_trees
from torch import nn

import torch_threadsafe_compile

X = torch.ones(2, 8)
START_UP = """
import gc, time, {modules}
gc.collect()  # or the one that is due after these imports would be charged to us
start = time.perf_counter()
import torch_threadsafe_compile
torch_threadsafe_compile.enable(strict=True)
print(time.perf_counter() - start)
"""
Timer = Callable[[], float]


def model() -> nn.Module:
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8), nn.LayerNorm(8))


def attend(x: torch.Tensor) -> torch.Tensor:
    return nn.functional.scaled_dot_product_attention(*[x[None, None]] * 3)


def warm(function: Callable[[torch.Tensor], object], calls: int = 20) -> Timer:
    """Batches are short, so that some fit between two context switches on a busy machine."""
    function(X)
    return lambda: min(timeit.repeat(lambda: function(X), number=calls, repeat=30)) / calls


def add_one(**options: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    return torch.compile(lambda x: x + 1, **options)


def thread_per_request(function: Callable[[torch.Tensor], object]) -> Timer:
    def request(x: torch.Tensor) -> None:
        thread = threading.Thread(target=function, args=(x,))
        thread.start()
        thread.join()

    function(X)
    return warm(request, calls=3)


def cold(backend: str) -> Timer:
    """Graph caches are off, and the first call has built the C++ kernel that all later ones use."""

    def compile_and_train() -> float:
        torch._dynamo.reset()
        gc.collect()  # or a full collection lands in some compiles and not in others
        compiled, start = torch.compile(model(), backend=backend), time.perf_counter()
        compiled(X).sum().backward()
        return time.perf_counter() - start

    compile_and_train()
    return compile_and_train


CASES: dict[str, Callable[[], Timer]] = {
    "warm x + 1, eager backend": lambda: warm(add_one(backend="eager")),
    "warm x + 1, Inductor": lambda: warm(add_one()),
    "warm x + 1, Inductor, fullgraph": lambda: warm(add_one(fullgraph=True)),
    "warm x + 1, Inductor, fullgraph, 0 idle threads": lambda: warm(add_one(fullgraph=True)),
    "warm x + 1, Inductor, fullgraph, 1000 idle threads": lambda: warm(add_one(fullgraph=True)),
    "thread per request": lambda: thread_per_request(add_one(fullgraph=True)),
    "thread per request, 1000 idle threads": lambda: thread_per_request(add_one(fullgraph=True)),
    "warm compiled module": lambda: warm(torch.compile(model())),
    "eager module": lambda: warm(model()),
    "attention without dropout": lambda: warm(attend),
    "random op, rand_like": lambda: warm(torch.rand_like),
    "random op, dropout": lambda: warm(nn.functional.dropout),
    "random op, multinomial": lambda: warm(lambda x: torch.multinomial(x, 1)),
    "cold compile, aot_eager": lambda: cold("aot_eager"),
    "cold compile, Inductor": lambda: cold("inductor"),
}


def set_up(with_library: bool) -> None:
    if with_library:
        torch_threadsafe_compile.enable(strict=True)
    if hasattr(os, "sched_setaffinity"):  # both on one core, as cores differ in speed
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    torch.set_num_threads(1)
    torch._inductor.config.compile_threads = 1
    torch._inductor.config.fx_graph_cache = False
    torch._functorch.config.enable_autograd_cache = False


@functools.cache
def timer(case: str) -> Timer:
    idle = re.search(r"(\d+) idle threads", case)
    for _ in range(int(idle[1]) if idle else 1):
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    return CASES[case]()


def seconds(case: str, depth: int = 0) -> float:
    """CPython maps its stack in chunks, so times swing by 15% with the caller's depth."""
    return seconds(case, depth - 1) if depth else timer(case)()


def time_pairs(case: str, duration: float) -> list[tuple[float, float]]:
    fork = multiprocessing.get_context("fork")
    with (
        ProcessPoolExecutor(1, fork, set_up, (False,)) as stock,
        ProcessPoolExecutor(1, fork, set_up, (True,)) as library,
    ):
        for process in (stock, library):
            process.submit(seconds, case).result()
        pairs, end = [], time.monotonic() + duration
        for order in itertools.cycle([(stock, library), (library, stock)]):
            depth = random.randrange(200)
            times = {process: process.submit(seconds, case, depth).result() for process in order}
            pairs.append((times[stock], times[library]))
            if time.monotonic() > end:
                break
    return pairs


def start_up(modules: str) -> float:
    command = [sys.executable, "-c", START_UP.format(modules=modules)]
    return statistics.median(float(subprocess.check_output(command)) for _ in range(5))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3, help="for each pair of processes")
    parser.add_argument("--only", default="", help="keep the rows whose name matches this")
    options = parser.parse_args()
    print(f"torch {torch.__version__}, Python {sys.version.split()[0]}")
    for case in CASES:
        if re.search(options.only, case):
            duration = options.seconds * (4 if "cold" in case else 1)
            pairs = [pair for _ in range(3) for pair in time_pairs(case, duration)]
            low, ratio, high = statistics.quantiles(library / stock for stock, library in pairs)
            stock = statistics.median(stock for stock, _ in pairs) * 1e6
            print(
                f"{case}: {ratio:.3f}x of {stock:,.0f} us, or {stock * (ratio - 1):+,.1f} us "
                f"(quartiles {low:.2f} to {high:.2f})"
            )
    for modules in ("torch", "torch._inductor.compile_fx, torch.export._trace"):
        if re.search(options.only, label := f"start-up after importing {modules}"):
            print(f"{label}: {start_up(modules):.3f} s")


if __name__ == "__main__":
    main()
