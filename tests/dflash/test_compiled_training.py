"""Training with compiled layers in several threads, each time from an empty compile cache."""

import functools
import os
import threading

import pytest
import torch
import wrapt
from torch.fx.experimental.proxy_tensor import get_proxy_mode

import torch_threadsafe_compile
from dflash_reference import evaluate, train
from dflash_reference._data.schedule import Schedule
from dflash_reference._target import Target
from dflash_reference._training.replica import Replica
from tests.harness import ChildFailed, Gate, in_fresh_process, wait

from .tiny import read_metrics, write_rows


def losses(config):
    return [row["loss"] for row in read_metrics(config.out)]


def train_cold(config):
    """Return the number of graphs that Inductor built, and Dynamo's reasons for giving up."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(config.out / "inductor")
    os.environ["TRITON_CACHE_DIR"] = str(config.out / "triton")
    train(config)
    counters = torch._dynamo.utils.counters
    return counters["inductor"]["fxgraph_cache_miss"], {
        **counters["graph_break"],
        **counters["unimplemented"],
    }


@pytest.fixture
def two_shapes(tmp_path):
    rows = [{"question": "Go", "answer": "abc " * count} for count in (5, 40, 9, 50, 14, 7)]
    return write_rows(tmp_path / "two_shapes.jsonl", rows)


def check_threads_match_one_eager_cpu_thread(configure, data, device, tolerance, **changes):
    eager = configure("qwen3_5", data=data)
    threaded = configure(
        "qwen3_5",
        data=data,
        checkpointing=True,
        target_devices=[device] * 2,
        drafter_devices=[device] * 3,
        **changes,
    )
    graphs, give_ups = in_fresh_process(train_cold, threaded)
    train(eager)
    assert graphs >= 4  # forward and backward, for each shape
    assert not give_ups
    assert losses(threaded) == pytest.approx(losses(eager), rel=tolerance)
    return threaded.out / "drafter"


def test_compiled_threads_match_one_eager_thread(configure, two_shapes):
    check_threads_match_one_eager_cpu_thread(configure, two_shapes, "cpu", 1e-4, compile=True)


@pytest.mark.gpu
@pytest.mark.parametrize("compile_layers", [True, False])
def test_gpu_threads_match_one_cpu_thread(configure, two_shapes, compile_layers):
    drafter = check_threads_match_one_eager_cpu_thread(
        configure, two_shapes, "cuda:0", 1e-3, dtype="float32", compile=compile_layers
    )
    result = evaluate(drafter, two_shapes, limit=1, device="cuda", dtype="float32")
    assert result.identical == 1.0


def train_beside_a_parked_compile(config, with_library):
    """Step 1 warms the short shape. In step 2, drafter 0 is held in its trace of the long one.

    Meanwhile drafter 1 makes a warm call, and the two targets' forward passes overlap.
    """
    if not with_library:
        torch_threadsafe_compile.enable = lambda: None
        with torch._subclasses.FakeTensorMode():  # keeps an unrelated crash of torch 2.11 out
            pass
    torch.compile = functools.partial(torch.compile, backend="aot_eager")  # traces as Inductor does
    Schedule.sample_at = lambda _, position: position
    tracing, first_target = Gate(), Gate()
    finished = [threading.Event() for _ in range(3)]
    two_steps_ready = [threading.Event() for _ in range(2)]
    here = threading.local()

    def hold_the_trace(create_node, _tracer, args, kwargs):
        in_second_shape = getattr(here, "position", None) == 2
        if in_second_shape and get_proxy_mode() and not tracing.reached.is_set():
            tracing.reached.set()
            for event in finished:
                wait(event)
        return create_node(*args, **kwargs)

    def order_drafters(accumulate, _replica, args, _kwargs):
        here.position = args[0]
        for event in two_steps_ready:  # or the first compile would meet a target by chance
            wait(event)
        if here.position == 3:
            wait(tracing.reached)
        accumulate(*args)
        if here.position == 3:
            finished[2].set()

    def order_targets(hidden_states, target, args, _kwargs):
        here.calls = getattr(here, "calls", 0) + 1
        rank = int(threading.current_thread().name[-1])
        if here.calls < 3:
            result = hidden_states(*args)
            if here.calls == 2:
                two_steps_ready[rank].set()
            return result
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


def train_in_order(config):
    Schedule.sample_at = lambda _, position: position
    train(config)


@pytest.fixture
def configure_race(configure, tmp_path):
    rows = [{"question": "Go", "answer": "abc " * count} for count in (5, 6, 40, 7, 8, 9)]
    data = write_rows(tmp_path / "race.jsonl", rows)
    devices = {"target_devices": ["cpu"] * 2, "drafter_devices": ["cpu"] * 2}
    return functools.partial(configure, data=data, steps=3, batch_size=2, **devices)


def test_with_the_library_a_parked_compile_changes_nothing(configure_race):
    raced, calm = configure_race(compile=True), configure_race()
    in_fresh_process(train_beside_a_parked_compile, raced, with_library=True)
    in_fresh_process(train_in_order, calm)
    assert losses(raced) == pytest.approx(losses(calm), rel=1e-5)


@pytest.mark.skipif(torch.__version__ >= "2.16", reason="this torch keeps both flags per thread")
def test_without_the_library_the_same_run_goes_wrong(configure_race):
    symptom = "hidden states instead of" if torch.__version__ >= "2.13" else "symbolically trace"
    with pytest.raises(ChildFailed, match=symptom):
        in_fresh_process(train_beside_a_parked_compile, configure_race(compile=True), False)
