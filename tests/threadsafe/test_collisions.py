"""Only a real collision is reported."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch._dynamo.comptime import comptime

import torch_threadsafe_compile as library
from tests.harness import Gate, spawn_until
from torch_threadsafe_compile._proof.races.support import X, compile_cold, export, while_parked

from .support import fresh, library_log

PAUSES = []


@fresh
def test_threads_that_do_not_collide_are_not_reported():
    library.enable(strict=True)
    log, gate, pool = library_log(), Gate(), ThreadPoolExecutor(1)
    spawn_until(gate, gate.park)
    torch.set_default_dtype(torch.float64)
    for dtype in (torch.float16, torch.float32):  # each takes over from one who is done with it
        pool.submit(torch.set_default_dtype, dtype).result()

    def put_back(pause):
        torch.set_default_dtype(torch.float64)
        torch.set_default_dtype(torch.float32)
        torch.backends.cudnn.benchmark = True
        torch.backends.cuda.matmul.allow_tf32 = True
        torch.backends.cuda.matmul.allow_tf32 = False
        pause()

    def same_value():
        torch.set_default_dtype(torch.float64)
        torch.set_default_dtype(torch.float32)
        torch.backends.cudnn.benchmark = True
        torch.backends.cuda.matmul.allow_tf32 = True

    while_parked(put_back, same_value)
    while_parked(compile_cold, lambda: torch.set_default_dtype(torch.float32))
    while_parked(export, lambda: torch.nn.Linear(4, 4)(X))
    torch.export.export(torch.nn.Conv1d(2, 2, 1), (X,))
    assert log.getvalue() == ""
    assert type(torch.nn.functional) is type(threading)


@fresh
def test_a_change_that_begins_and_ends_within_a_compile_restarts_it():
    library.enable(strict=True)
    log = library_log()

    def in_another_thread(dtype):
        thread = threading.Thread(target=torch.set_default_dtype, args=(dtype,), name="setter")
        thread.start()
        thread.join()

    PAUSES.extend([torch.float32, torch.bfloat16])

    def change(_):
        if PAUSES:
            in_another_thread(PAUSES.pop())

    def function(x):
        comptime(change)
        dtype = torch.ones(1).dtype
        comptime(change)
        return x.to(dtype)

    assert torch.compile(function, backend="eager")(X).dtype == torch.float32
    assert "'setter' changed the default dtype, which a compile in thread 'Main" in log.getvalue()


@fresh
def test_a_compile_under_another_threads_setting_is_reported():
    library.enable(strict=True)
    log = library_log()
    while_parked(lambda pause: (torch.set_default_dtype(torch.float64), pause()), compile_cold)
    assert "changed the default dtype, which a compile in thread 'Main" in log.getvalue()
