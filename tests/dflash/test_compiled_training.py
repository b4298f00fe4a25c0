"""Training with compiled layers in several threads, each time from an empty compile cache."""

import dataclasses
import functools
import os
import threading

import pytest
import torch
import wrapt
from torch.fx.experimental.proxy_tensor import get_proxy_mode

import torch_threadsafe_compile
from dflash_reference import InputError, evaluate, train
from dflash_reference._concurrency.cuda_graphs import GraphRecorder
from dflash_reference._target.model import Target
from dflash_reference._training.replica import Replica
from dflash_reference._training.workers import DrafterWorker, TargetWorker
from tests.harness import ChildFailed, Gate, in_fresh_process, wait
from torch_threadsafe_compile._proof.races.support import keep_cuda_stand_in_alive

from .runs import after_each_call
from .tiny import read_metrics, write_rows


def losses(config):
    return [row["loss"] for row in read_metrics(config.out)]


def train_and_count(config, cache):
    """Return Inductor's cache misses, the graphs made after warm-up, and reasons for giving up."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache / "inductor")
    counters, at_end_of_warm_up = torch._dynamo.utils.counters, []

    def compiled_so_far():
        inductor = counters["inductor"]
        lookups = inductor["fxgraph_cache_miss"] + inductor["fxgraph_cache_hit"]
        return counters["stats"]["unique_graphs"] + lookups

    def note(warm_up, *_):
        warm_up()
        at_end_of_warm_up.append(compiled_so_far())

    for worker in (DrafterWorker, TargetWorker):
        wrapt.wrap_function_wrapper(worker, "warm_up", note)
    train(config)
    give_ups = {**counters["graph_break"], **counters["unimplemented"]}
    late = compiled_so_far() - max(at_end_of_warm_up)
    return counters["inductor"]["fxgraph_cache_miss"], late, give_ups


@pytest.fixture
def configure_varied(configure, tmp_path):
    """Samples of 15 to 500 tokens, in two sizes of context and two of chunk."""
    rows = [{"question": "Go", "answer": "abc " * n} for n in (1, 120, 9, 50, 2, 14, 80, 3, 30, 4)]
    data = write_rows(tmp_path / "varied.jsonl", rows)
    sizes = {"anchors": 64, "batch_size": 3, "steps": 8}
    return functools.partial(configure, data=data, position_weights="dpace", **sizes)


def check_matches_one_eager_cpu_thread(configure, cache, tolerance, **changes):
    compiled = configure(**changes)
    eager = configure(position_weights=compiled.position_weights)
    misses, late, give_ups = in_fresh_process(train_and_count, compiled, cache)
    train(eager)
    assert misses >= 2
    assert (late, give_ups) == (0, {})
    assert losses(compiled) == pytest.approx(losses(eager), rel=tolerance)
    return compiled


def test_threads_compile_nothing_after_warm_up_or_on_a_second_start(configure_varied, tmp_path):
    changes = {"compile": True, "target_devices": ["cpu"] * 2, "drafter_devices": ["cpu"] * 3}
    first = check_matches_one_eager_cpu_thread(configure_varied, tmp_path, 1e-4, **changes)
    second = configure_varied(**changes)
    assert in_fresh_process(train_and_count, second, tmp_path) == (0, 0, {})
    assert losses(second) == losses(first)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "changes",
    [
        {"profile": True, "cuda_graphs": False},
        {"compile": False, "checkpointing": True, "keep_gib": 1},
        {"cuda_graphs": True, "position_weights": "decay"},
        {"target_devices": ["cpu"] * 2},
        {"drafter_devices": ["cpu"] * 2},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_gpu_threads_match_one_cpu_thread(configure_varied, tmp_path, changes):
    devices = {"target_devices": ["cuda:0"] * 2, "drafter_devices": ["cuda:0"] * 3}
    config = check_matches_one_eager_cpu_thread(
        configure_varied, tmp_path, 1e-3, dtype="float32", **{**devices, **changes}
    )
    if config.profile:
        assert '"cat": "kernel"' in (config.out / "trace.json").read_text()
    result = evaluate(config.out / "drafter", config.data, limit=1, device="cuda", dtype="float32")
    assert result.identical == 1.0


def train_and_count_captures(config):
    threads = []
    after_each_call(
        pytest.MonkeyPatch(),
        GraphRecorder,
        "capture",
        lambda *_: threads.append(threading.current_thread().name),
    )
    train(config)
    return set(threads)


@pytest.mark.gpu
def test_target_and_drafter_threads_replay_graphs_beside_each_other(configure_varied):
    devices = {"target_devices": ["cuda:0"] * 2, "drafter_devices": ["cuda:0"] * 2}
    graphed = configure_varied(dtype="bfloat16", queue_gib=1e-3, steps=16, **devices)
    threads = in_fresh_process(train_and_count_captures, graphed)
    assert threads == {"target-0", "target-1", "drafter-0", "drafter-1"}
    train(eager := configure_varied(steps=16))
    assert losses(graphed) == pytest.approx(losses(eager), rel=0.02)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_threads_on_two_gpus_match_one_cpu_thread(configure_varied, tmp_path):
    devices = {"target_devices": ["cuda:1", "cuda:0"], "drafter_devices": ["cuda:0", "cuda:1"]}
    check_matches_one_eager_cpu_thread(configure_varied, tmp_path, 1e-3, dtype="float32", **devices)


def train_beside_a_parked_compile(config, with_library):
    """Drafter 0 warms up one shape, and is held in its trace of the next.

    Meanwhile drafter 1 makes a warm call, and the two targets' forward passes overlap. They take
    the path of a model that cannot be hooked, which relies on transformers' hidden states.
    """
    if not with_library:
        torch_threadsafe_compile.enable = lambda: None
        keep_cuda_stand_in_alive()
    torch.compile = functools.partial(compile_with_aot_eager, torch.compile)
    Target.layers = None
    tracing, first_target = Gate(), Gate()
    finished = [threading.Event() for _ in range(3)]
    here = threading.local()

    def rank_and_call():
        here.calls = getattr(here, "calls", 0) + 1
        return int(threading.current_thread().name[-1]), here.calls

    def hold_the_trace(create_node, _tracer, args, kwargs):
        if getattr(here, "calls", 0) == 2 and get_proxy_mode() and not tracing.reached.is_set():
            tracing.reached.set()
            for event in finished:
                wait(event)
        return create_node(*args, **kwargs)

    def order_drafters(accumulate, _replica, args, _kwargs):
        if rank_and_call() != (1, 1):
            return accumulate(*args)
        wait(tracing.reached)
        result = accumulate(*args)
        finished[2].set()
        return result

    def order_targets(hidden_states, target, args, _kwargs):
        rank, call = rank_and_call()
        if call > 1:
            return hidden_states(*args)
        wait(tracing.reached)
        if rank == 0:
            target.model.model.layers[1].register_forward_hook(lambda *_: first_target.park())
        else:
            wait(first_target.reached)
        result = hidden_states(*args)
        if rank == 1:
            first_target.open()
        finished[rank].set()
        return result

    wrapt.wrap_function_wrapper(torch.fx.Tracer, "create_node", hold_the_trace)
    wrapt.wrap_function_wrapper(Replica, "accumulate", order_drafters)
    wrapt.wrap_function_wrapper(Target, "hidden_states", order_targets)
    train(config)


def compile_with_aot_eager(compile_plainly, function, **_inductor_options):
    return compile_plainly(function, backend="aot_eager")  # traces as Inductor does


@pytest.fixture
def configure_race(configure, tmp_path):
    rows = [{"question": "Go", "answer": "abc " * count} for count in (5, 6, 40, 7, 8, 9)]
    data = write_rows(tmp_path / "race.jsonl", rows)
    devices = {"target_devices": ["cpu"] * 2, "drafter_devices": ["cpu"] * 2}
    return functools.partial(configure, data=data, steps=3, batch_size=2, **devices)


def test_with_the_library_a_parked_compile_changes_nothing(configure_race):
    raced, calm = configure_race(compile=True), configure_race()
    in_fresh_process(train_beside_a_parked_compile, raced, with_library=True)
    train(calm)
    assert losses(raced) == pytest.approx(losses(calm), rel=1e-5)


@pytest.mark.skipif(torch.__version__ >= "2.16", reason="this torch keeps both flags per thread")
def test_without_the_library_the_same_run_goes_wrong(configure_race):
    symptom = "hidden states instead of" if torch.__version__ >= "2.13" else "symbolically trace"
    with pytest.raises(ChildFailed, match=symptom):
        in_fresh_process(train_beside_a_parked_compile, configure_race(compile=True), False)


def train_without_a_patch(config):
    os.environ["TORCH_THREADSAFE_COMPILE_SKIP"] = "fx_tracing_flag"
    with pytest.raises(InputError, match=r"fx_tracing_flag is skipped .* --no-compile"):
        train(config)
    assert not os.path.exists(config.out)
    train(dataclasses.replace(config, compile=False))


def test_a_compiled_run_is_refused_without_a_patch_that_it_needs(configure):
    config = configure(compile=True, steps=1)
    in_fresh_process(train_without_a_patch, config)
    assert len(losses(config)) == 1
