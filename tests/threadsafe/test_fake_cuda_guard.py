import threading

import pytest
import torch

from .support import X, check_race


def compile_after_the_first_compiling_thread_ended():
    results = []
    for rows in range(2, 6):
        compiled = torch.compile(lambda x: x + 1, backend="eager", dynamic=False)
        thread = threading.Thread(
            target=lambda f=compiled, n=rows: results.append(f(X.repeat(n, 1)))
        )
        thread.start()
        thread.join()
        # An idle thread takes over the storage of the one that ended.
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    assert [len(result) for result in results] == [4, 6, 8, 10]


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU there is no stand-in")
def test_compile_after_the_first_compiling_thread_ended():
    check_race(compile_after_the_first_compiling_thread_ended, "fake_cuda_guard", "crashed")
