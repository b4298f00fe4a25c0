"""Programs whose work does not overlap keep stock's bits, and other sides of the seeding rule."""

import io
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_threadsafe_compile as library
from tests.harness import PATIENCE, Gate, beside, spawn, spawn_until
from torch_threadsafe_compile._mechanisms import rng_replay, rng_streams, tasks
from torch_threadsafe_compile._proof.races.generators import Bystander
from torch_threadsafe_compile._proof.races.support import while_parked

from .support import fresh, library_log

EXAMPLES = int(os.environ.get("SOAK_ROUNDS", "3")) * 100
STEPS = st.one_of(
    st.tuples(st.sampled_from(["draw", "seed"]), st.integers(1, 3)),
    st.tuples(st.sampled_from(["repeat", "load", "direct"]), st.integers(1, 3)),
)
BLOCKS = st.sampled_from(["thread", "executor", "pool", "fork", "checkpoint", "rewind"])
PROGRAMS = st.recursive(
    st.lists(STEPS, max_size=3),
    lambda inner: st.lists(STEPS | st.tuples(BLOCKS, inner), max_size=4),
    max_leaves=8,
)


def draw(count=1):
    return torch.rand(count, dtype=torch.float64).tolist()


def run(program, pools, drawn):
    for step, argument in program:

        def body(program=argument):
            run(program, pools, drawn)

        if step == "draw":
            drawn.extend(draw(argument))
        elif step == "seed":
            drawn.append(torch.rand((), generator=torch.manual_seed(argument)).item())
        elif step == "repeat":
            state = torch.get_rng_state()
            drawn.extend(draw() + draw())
            torch.set_rng_state(state)
            drawn.extend(draw(argument))
        elif step == "load":
            torch.set_rng_state(torch.Generator().manual_seed(argument).get_state())
        elif step == "direct":
            drawn.append(torch.default_generator.initial_seed())
        elif step == "thread":
            thread = threading.Thread(target=body)
            thread.start()
            thread.join()
        elif step == "executor":
            pools[0].submit(body).result()
        elif step == "pool":
            pools[1].apply(body)
        elif step == "rewind":
            state = torch.get_rng_state()
            body()
            torch.set_rng_state(state.clone())
        elif step == "fork":
            with torch.random.fork_rng(devices=[]):
                body()
        else:
            x = torch.ones(8, requires_grad=True)
            checkpoint(
                lambda x: body() or x * torch.rand(8), x, use_reentrant=False
            ).sum().backward()
            drawn.extend(x.grad.tolist())
    return drawn


@fresh
def test_work_that_does_not_overlap_keeps_stocks_bits():
    pools = ThreadPoolExecutor(16), ThreadPool(16)

    @settings(
        derandomize=True,
        deadline=None,
        database=None,
        max_examples=EXAMPLES,
    )
    @given(PROGRAMS)
    def record(program):
        programs.append([("seed", 0), *program, ("draw", 1)])

    programs = []
    record()
    on_stock = [run(program, pools, []) for program in programs]
    library.enable(strict=True)
    for program, expected in zip(programs, on_stock, strict=True):
        assert run(program, pools, []) == expected, program


SEGMENTS = st.recursive(
    st.lists(st.sampled_from(["dropout", "dropout", "others", "others", "seed"]), max_size=4),
    lambda inner: st.lists(
        inner | st.tuples(st.sampled_from(["fork", "rewind", "checkpoint"]), inner), max_size=3
    ),
    max_leaves=4,
)


def forward(segment, x, draw_elsewhere):
    if isinstance(segment, list):
        for part in segment:
            x = forward(part, x, draw_elsewhere)
    elif segment == "dropout":
        x = x * torch.rand(8)
    elif segment == "others":
        draw_elsewhere()
    elif segment == "seed":
        torch.manual_seed(7)
    elif segment[0] == "fork":
        with torch.random.fork_rng(devices=[]):
            x = forward(segment[1], x, draw_elsewhere)
    elif segment[0] == "rewind":
        state = torch.get_rng_state()
        x = forward(segment[1], x, draw_elsewhere)
        torch.set_rng_state(state)
    else:
        x = checkpoint(lambda x: forward(segment[1], x, draw_elsewhere), x, use_reentrant=False)
    return x


@fresh
def test_any_checkpointed_segment_has_right_gradients_beside_other_draws():
    library.enable(strict=True)
    bystander, pool = Bystander("cpu"), ThreadPoolExecutor(1)

    def step(segment):
        x, is_forward = torch.ones(8, requires_grad=True), True
        whole = ("checkpoint", ["dropout", "others", segment, "dropout"])
        output = forward(whole, x, lambda: is_forward and bystander(1))
        is_forward = False
        output.sum().backward()
        torch.testing.assert_close(x.grad, output, rtol=1e-5, atol=0)

    @settings(derandomize=True, deadline=None, database=None, max_examples=EXAMPLES // 2)
    @given(SEGMENTS)
    def check(segment):
        step(segment)
        pool.submit(step, segment).result()

    check()


def stream(seed, count):
    return torch.rand(
        count, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)
    ).tolist()


@fresh
def test_a_seed_is_not_handed_back_once_others_have_drawn():
    library.enable(strict=True)
    torch.manual_seed(0)
    gate = Gate()
    worker = threading.Thread(target=lambda: (torch.manual_seed(1), gate.park()))
    worker.start()
    gate.reached.wait(PATIENCE)
    drawn = draw()
    gate.open()
    worker.join()
    assert drawn + draw() == stream(0, 2)


@fresh
def test_a_seed_is_not_handed_back_once_the_submitter_has_seeded():
    library.enable(strict=True)
    gate = Gate()
    trial = ThreadPoolExecutor(1).submit(lambda: (gate.park(), torch.manual_seed(1)))
    torch.manual_seed(0)
    gate.open()
    trial.result(PATIENCE)
    assert draw() == stream(0, 1)


@fresh
def test_a_seed_from_a_pools_initializer_serves_its_tasks():
    library.enable(strict=True)
    pool = ThreadPoolExecutor(1, initializer=torch.manual_seed, initargs=(5,))
    drawn = [(pool.submit(draw).result(), draw())[0][0] for _ in range(3)]
    assert drawn == stream(5, 3)


@fresh
def test_an_unseeded_thread_that_goes_back_repeats_its_own_draws_and_nobody_elses():
    library.enable(strict=True)

    def go_back():
        state, first = torch.get_rng_state(), draw()
        gate.park()
        first += draw()
        state = state.clone()  # and the tensor that it read is gone
        torch.set_rng_state(state)
        return first, draw() + draw(), draw()

    gate = Gate()
    (first, again, later), others = beside(gate, go_back, draw)
    assert again == first
    everyones = first + others + later + draw()
    assert len(set(everyones)) == len(everyones)


@fresh
def test_a_state_that_was_edited_is_a_seed_and_pickles_as_ever():
    library.enable(strict=True)

    def edit():
        state = torch.get_rng_state()
        torch.save(state, file := io.BytesIO())
        assert torch.equal(torch.load(io.BytesIO(file.getvalue())), state)
        torch.set_rng_state(state.copy_(torch.Generator().manual_seed(3).get_state()))
        return draw()

    assert spawn(edit).result(PATIENCE) == stream(3, 1)
    assert not rng_streams._saves


@fresh
def test_kept_states_share_one_log_that_forgets_what_none_needs():
    library.enable(strict=True)
    kept, bystander = [torch.get_rng_state() for _ in range(3)], Bystander("cpu")
    for _ in range(50):
        bystander(1)
        kept = [*kept[1:], torch.get_rng_state()]
        draw()
    (log,) = {save.log for save in rng_streams._saves.values()}
    assert len(log.jumps) < 20


@fresh
def test_errors_leave_a_thread_on_its_starters_stream():
    library.enable(strict=True)
    torch.manual_seed(0)

    def fail(pause):
        with pytest.raises(RuntimeError):
            torch.set_rng_state(torch.zeros(3, dtype=torch.uint8))
        with pytest.raises(ZeroDivisionError), torch.random.fork_rng(devices=[]):
            draw() and 1 / 0
        with pytest.raises(NotImplementedError, match="not implemented for 'Bool'"):
            torch.empty(1, dtype=torch.bool).uniform_()
        drawn.extend(draw())
        pause()

    drawn = []
    while_parked(fail, lambda: drawn.extend(draw()))
    assert drawn == stream(0, 2)


@fresh
def test_a_forked_child_goes_on_with_the_forking_threads_stream():
    library.enable(strict=True)

    def fork():
        torch.manual_seed(4)
        torch.cuda._initialization_lock.acquire()  # as another thread that seeds would hold it
        if not (child := os.fork()):
            is_continued = draw() == stream(4, 1)
            os._exit(not is_continued or torch.cuda._initialization_lock.locked())
        return os.waitpid(child, 0)[1]

    assert spawn(fork).result(PATIENCE) == 0


@fresh
def test_too_many_interruptions_are_reported():
    library.enable(strict=True)
    rng_replay._MOST_JUMPS, log = 1, library_log()

    def segment(x):
        for _ in range(3):
            spawn(draw).result(PATIENCE)
            x = nn.functional.dropout(x)
        return x

    checkpoint(segment, torch.ones(4, requires_grad=True), use_reentrant=True).sum().backward()
    assert log.getvalue().count("Seed each thread") == 1


@fresh
def test_threads_that_each_start_the_next_keep_no_long_lineage():
    library.enable(strict=True)
    pool, done = ThreadPoolExecutor(1), Gate()

    def step(left):
        if left:
            pool.submit(step, left - 1)
        else:
            depths.append(len(list(tasks.current().lineage())))
            done.reached.set()

    depths = []
    step(50)
    done.reached.wait(PATIENCE)
    assert depths == [2]


@fresh
def test_disable_removes_the_kernels_unless_another_thread_could_be_in_one():
    def has_kernel():
        return torch._C._dispatch_has_kernel_for_dispatch_key("aten::uniform_", "BackendSelect")

    with library.enabled(strict=True):
        assert has_kernel()
    assert not has_kernel()
    with library.enabled(strict=True):
        gate = Gate()
        spawn_until(gate, gate.park)
    torch.manual_seed(0)
    assert has_kernel() and draw(2) == stream(0, 2)
